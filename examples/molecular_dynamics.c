/*
 * The simulation of molecular_dynamics.py in C, with no Python at run time.
 *
 *   python examples/molecular_dynamics.py potential.opweld
 *   opweld export potential.opweld --out build
 *   cc -O2 -fopenmp -Ibuild examples/molecular_dynamics.c build/potential.o -lm -o build/md
 *   build/md [STEPS [FILE]]
 *
 * FILE receives each atom's position and force at every step, as text.
 */
#define _POSIX_C_SOURCE 199309L
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#include "potential.h"

enum { SIDE = 6, ATOMS = SIDE * SIDE * SIDE };
static const float CUTOFF = 1.8f, TIME_STEP = 0.02f;

static float positions[ATOMS][3], velocities[ATOMS][3], forces[ATOMS][3];
static int64_t pairs[2 * ATOMS * ATOMS], pair_count;
static void *scratch;
static size_t scratch_bytes;
static double model_seconds;

static double now(void)
{
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + 1e-9 * time.tv_nsec;
}

/* The model takes [2][pair_count]: all first atoms, then all second atoms. */
static void find_pairs(void)
{
    int64_t *second = pairs + ATOMS * ATOMS;
    pair_count = 0;
    for (int i = 0; i < ATOMS; i++)
        for (int j = 0; j < ATOMS; j++) {
            float square = 0;
            for (int axis = 0; axis < 3; axis++) {
                float gap = positions[j][axis] - positions[i][axis];
                square += gap * gap;
            }
            if (i != j && square < CUTOFF * CUTOFF) {
                pairs[pair_count] = i;
                second[pair_count++] = j;
            }
        }
    memmove(pairs + pair_count, second, pair_count * sizeof *pairs);
}

/* Updates the forces, and gives the potential energy. */
static float find_forces(void)
{
    char message[OPWELD_MESSAGE_BYTES];
    float energy;
    find_pairs();

    double start = now();
    size_t needed = potential_scratch_bytes(ATOMS, 2, pair_count);
    if (needed > scratch_bytes) {
        free(scratch);
        scratch_bytes = needed + needed / 4;
        scratch = malloc(scratch_bytes);
    }
    int status = potential_run(ATOMS, 2, pair_count, *positions, pairs, &energy, *forces,
                               scratch, scratch_bytes, message);
    if (status != OPWELD_OK) {
        fprintf(stderr, "The model failed: %s\n", message);
        exit(1);
    }
    model_seconds += now() - start;
    return energy;
}

static void advance(float values[ATOMS][3], float rates[ATOMS][3], float time)
{
    for (int i = 0; i < ATOMS; i++)
        for (int axis = 0; axis < 3; axis++)
            values[i][axis] += rates[i][axis] * time;
}

int main(int count, char **arguments)
{
    int steps = count > 1 ? atoi(arguments[1]) : 100;
    FILE *trajectory = count > 2 ? fopen(arguments[2], "w") : NULL;
    if (count > 2 && !trajectory) {
        perror(arguments[2]);
        return 1;
    }
    for (int i = 0; i < ATOMS; i++)
        for (int axis = 0, rest = i; axis < 3; axis++, rest /= SIDE)
            positions[i][axis] = rest % SIDE + 0.3f * ((float)rand() / (float)RAND_MAX - 0.5f);

    float first = find_forces(), energy = first;
    int64_t fewest = pair_count, most = pair_count;
    for (int step = 0; step < steps; step++) {
        advance(velocities, forces, TIME_STEP / 2);
        advance(positions, velocities, TIME_STEP);
        energy = find_forces();
        advance(velocities, forces, TIME_STEP / 2);
        fewest = pair_count < fewest ? pair_count : fewest;
        most = pair_count > most ? pair_count : most;
        for (int i = 0; trajectory && i < ATOMS; i++)
            fprintf(trajectory, "%.9g %.9g %.9g %.9g %.9g %.9g\n", positions[i][0], positions[i][1],
                    positions[i][2], forces[i][0], forces[i][1], forces[i][2]);
    }

    for (int i = 0; i < ATOMS; i++)
        for (int axis = 0; axis < 3; axis++)
            energy += velocities[i][axis] * velocities[i][axis] / 2;
    printf("drift %.4f, %lld to %lld pairs, %.3f ms a call\n", energy - first, (long long)fewest,
           (long long)most, 1e3 * model_seconds / (steps + 1));
    free(scratch);
    return trajectory && fclose(trajectory) ? 1 : 0;
}
