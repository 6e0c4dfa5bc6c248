"""The functions, in LLVM IR, by which compiled code starts its kernels and records a failure."""

from opweld.backends.cpu import frame
from opweld.backends.cpu.frame import read_word
from opweld.backends.cpu.kernels import BESIDE, CODE, CYCLES, FIRST_OPERAND, FRAME, NEXT_TASK, TASKS

CHECKING = f"""
define internal void @fail(ptr %frame, i64 %number, i64 %value, i64 %position, i64 %bound) cold {{
  %slot = getelementptr i64, ptr %frame, i64 {frame.FAILED}
  %old = cmpxchg ptr %slot, i64 0, i64 %number monotonic monotonic
  %first = extractvalue {{i64, i1}} %old, 1
  br i1 %first, label %record, label %done
record:
  %a = getelementptr i64, ptr %frame, i64 {frame.VALUE}
  %b = getelementptr i64, ptr %frame, i64 {frame.POSITION}
  %c = getelementptr i64, ptr %frame, i64 {frame.BOUND}
  store i64 %value, ptr %a
  store i64 %position, ptr %b
  store i64 %bound, ptr %c
  br label %done
done:
  ret void
}}
"""

# An observer sees a branch or a loop as one step, since it cannot know which kernels will run.
CONTROLLING = f"""
define internal void @enter(ptr %frame, ptr %control) {{
entry:
  {read_word("observer", "ptr", "frame", frame.OBSERVER)}
  %is_observed = icmp ne ptr %observer, null
  br i1 %is_observed, label %observe, label %plain
observe:
  call void %observer()
  store ptr null, ptr %observer.at
  call void %control(ptr %frame)
  store ptr %observer, ptr %observer.at
  call void %observer()
  ret void
plain:
  call void %control(ptr %frame)
  ret void
}}
"""


def launching(least_for_threads: int) -> str:
    """`prepare` resets a kernel's words, and copies in those of the frame in a list that ends in -1.

    `launch` runs a wave of kernels. For an observer, it runs them one after another.
    """
    return f"""
define internal void @prepare(ptr %frame, ptr %words, ptr %list) {{
entry:
  %counters = getelementptr i64, ptr %words, i64 {NEXT_TASK}
  store <2 x i64> zeroinitializer, ptr %counters
  %own = getelementptr i64, ptr %words, i64 {FRAME}
  store ptr %frame, ptr %own
  %operands = getelementptr i64, ptr %words, i64 {FIRST_OPERAND}
  br label %each
each:
  %at = phi i64 [0, %entry], [%next, %copy]
  %listed = getelementptr i32, ptr %list, i64 %at
  %word = load i32, ptr %listed
  %is_end = icmp slt i32 %word, 0
  br i1 %is_end, label %done, label %copy
copy:
  %from = getelementptr i64, ptr %frame, i32 %word
  %value = load i64, ptr %from
  %to = getelementptr i64, ptr %operands, i64 %at
  store i64 %value, ptr %to
  %next = add i64 %at, 1
  br label %each
done:
  ret void
}}

define internal void @wave(ptr %first) {{
entry:
  br label %each
each:
  %words = phi ptr [%first, %entry], [%next, %each]
  {read_word("code", "ptr", "words", CODE)}
  call void %code(ptr %words)
  {read_word("next", "ptr", "words", BESIDE)}
  %is_last = icmp eq ptr %next, null
  br i1 %is_last, label %done, label %each
done:
  ret void
}}

define internal void @start(ptr %frame, ptr %code, ptr %words, i64 %tasks, i64 %cycles) {{
  {read_word("threads", "i64", "frame", frame.THREAD_COUNT)}
  %many_threads = icmp sgt i64 %threads, 1
  %many_tasks = icmp sgt i64 %tasks, 1
  %long = icmp sge i64 %cycles, {least_for_threads}
  %many = and i1 %many_threads, %many_tasks
  %share = and i1 %many, %long
  br i1 %share, label %team, label %alone
team:
  {read_word("parallel", "ptr", "frame", frame.PARALLEL)}
  %count = trunc i64 %threads to i32
  call void %parallel(ptr %code, ptr %words, i32 %count, i32 0)
  ret void
alone:
  call void %code(ptr %words)
  ret void
}}

define internal void @launch(ptr %frame, ptr %first) {{
entry:
  {read_word("observer", "ptr", "frame", frame.OBSERVER)}
  %is_observed = icmp ne ptr %observer, null
  br label %each
each:
  %words = phi ptr [%first, %entry], [%next, %step]
  %tasks_before = phi i64 [0, %entry], [%all_tasks, %step]
  %cycles_before = phi i64 [0, %entry], [%all_cycles, %step]
  {read_word("tasks", "i64", "words", TASKS)}
  {read_word("cycles", "i64", "words", CYCLES)}
  br i1 %is_observed, label %observe, label %step
observe:
  {read_word("code", "ptr", "words", CODE)}
  call void %observer()
  call void @start(ptr %frame, ptr %code, ptr %words, i64 %tasks, i64 %cycles)
  call void %observer()
  br label %step
step:
  %all_tasks = add i64 %tasks_before, %tasks
  %all_cycles = add i64 %cycles_before, %cycles
  {read_word("next", "ptr", "words", BESIDE)}
  %is_last = icmp eq ptr %next, null
  br i1 %is_last, label %end, label %each
end:
  br i1 %is_observed, label %done, label %together
together:
  call void @start(ptr %frame, ptr @wave, ptr %first, i64 %all_tasks, i64 %all_cycles)
  br label %done
done:
  ret void
}}
"""
