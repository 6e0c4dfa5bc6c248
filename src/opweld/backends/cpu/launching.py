"""The functions, in LLVM IR, by which compiled code starts its kernels and records a failure."""

from opweld.backends.cpu import frame
from opweld.backends.cpu.frame import read_word
from opweld.backends.cpu.kernels import (
    BESIDE,
    CODE,
    CYCLES,
    FIRST_OPERAND,
    FRAME,
    HOMES,
    LINE_WORDS,
    NEXT_TASK,
    TASKS,
)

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

# A thread takes tasks from its home range, so from kernel to kernel it meets the same rows, which
# are in its own cache. Then it helps with the other ranges. Who runs a task changes no result.
CLAIMING = f"""
define internal i64 @claim(ptr %words, i64 %thread, ptr %emptied) noinline {{
entry:
  {read_word("tasks", "i64", "words", TASKS)}
  {read_word("frame", "ptr", "words", FRAME)}
  {read_word("threads", "i64", "frame", frame.THREAD_COUNT)}
  %is_many = icmp sgt i64 %threads, {HOMES}
  %most = select i1 %is_many, i64 {HOMES}, i64 %threads
  %is_few = icmp slt i64 %tasks, %most
  %homes = select i1 %is_few, i64 %tasks, i64 %most
  %scaled = mul i64 %thread, %homes
  %own = udiv i64 %scaled, %threads
  br label %each
each:
  %count = load i64, ptr %emptied
  %has_more = icmp slt i64 %count, %homes
  br i1 %has_more, label %try, label %none
try:
  %turn = add i64 %own, %count
  %home = urem i64 %turn, %homes
  %before = mul i64 %home, %tasks
  %after = add i64 %before, %tasks
  %first = udiv i64 %before, %homes
  %end = udiv i64 %after, %homes
  %counter = getelementptr [{LINE_WORDS} x i64], ptr %words, i64 %home, i64 {NEXT_TASK}
  %taken = atomicrmw add ptr %counter, i64 1 monotonic
  %task = add i64 %first, %taken
  %is_left = icmp slt i64 %task, %end
  br i1 %is_left, label %found, label %next
next:
  %more = add i64 %count, 1
  store i64 %more, ptr %emptied
  br label %each
found:
  ret i64 %task
none:
  ret i64 -1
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

    `launch` runs a wave of kernels, on which each `member` of a team works. For an observer, it
    runs them one after another.
    """
    resets = "\n".join(
        f"  %home{at} = getelementptr i64, ptr %words, i64 {at * LINE_WORDS}\n"
        f"  store <2 x i64> zeroinitializer, ptr %home{at}"
        for at in range(HOMES)
    )
    return f"""
define internal void @prepare(ptr %frame, ptr %words, ptr %list) {{
entry:
{resets}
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

define internal void @wave(ptr %first, ptr %end, i64 %thread) {{
entry:
  br label %each
each:
  %words = phi ptr [%first, %entry], [%next, %each]
  {read_word("code", "ptr", "words", CODE)}
  {read_word("next", "ptr", "words", BESIDE)}
  call void %code(ptr %words, i64 %thread)
  %is_last = icmp eq ptr %next, %end
  br i1 %is_last, label %done, label %each
done:
  ret void
}}

define internal void @member(ptr %job) {{
entry:
  {read_word("first", "ptr", "job", 0)}
  {read_word("end", "ptr", "job", 1)}
  {read_word("frame", "ptr", "job", 2)}
  {read_word("number", "ptr", "frame", frame.THREAD_NUMBER)}
  {read_word("threads", "i64", "frame", frame.THREAD_COUNT)}
  %has_number = icmp ne ptr %number, null
  br i1 %has_number, label %ask, label %arrive
ask:
  %told = call i32 %number()
  br label %check
arrive:
  %arrivals = getelementptr i64, ptr %job, i64 3
  %arrived = atomicrmw add ptr %arrivals, i32 1 monotonic
  br label %check
check:
  %short = phi i32 [%told, %ask], [%arrived, %arrive]
  %thread = zext i32 %short to i64
  %is_needed = icmp slt i64 %thread, %threads
  br i1 %is_needed, label %work, label %done
work:
  call void @wave(ptr %first, ptr %end, i64 %thread)
  br label %done
done:
  ret void
}}

define internal void @start(ptr %frame, ptr %first, ptr %end, i64 %tasks, i64 %cycles) {{
  %job = alloca [4 x ptr], align 32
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
  %with_first = insertvalue [4 x ptr] zeroinitializer, ptr %first, 0
  %with_end = insertvalue [4 x ptr] %with_first, ptr %end, 1
  %whole = insertvalue [4 x ptr] %with_end, ptr %frame, 2
  store [4 x ptr] %whole, ptr %job
  call void %parallel(ptr @member, ptr %job, i32 %count, i32 0)
  ret void
alone:
  call void @wave(ptr %first, ptr %end, i64 0)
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
  {read_word("next", "ptr", "words", BESIDE)}
  br i1 %is_observed, label %observe, label %step
observe:
  call void %observer()
  call void @start(ptr %frame, ptr %words, ptr %next, i64 %tasks, i64 %cycles)
  call void %observer()
  br label %step
step:
  %all_tasks = add i64 %tasks_before, %tasks
  %all_cycles = add i64 %cycles_before, %cycles
  %is_last = icmp eq ptr %next, null
  br i1 %is_last, label %end, label %each
end:
  br i1 %is_observed, label %done, label %together
together:
  call void @start(ptr %frame, ptr %first, ptr null, i64 %all_tasks, i64 %all_cycles)
  br label %done
done:
  ret void
}}
"""
