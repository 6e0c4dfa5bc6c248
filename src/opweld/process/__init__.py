"""What any part may need of the process: forks, Ctrl-C, files and the terminal."""
