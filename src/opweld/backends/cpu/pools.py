"""Thread pools other than GNU OpenMP's, each behind a function that looks like `GOMP_parallel`.

That takes a kernel, its argument and a number of threads. A kernel claims tasks until none is left
and waits for no other, so it is enough to call it that many times, on any threads, and then wait.
"""

import ctypes
from dataclasses import dataclass

_START = "define void @parallel(ptr %code, ptr %words, i32 %count, i32 %flags)"
_PACK = """
  %job = alloca [2 x ptr]
  %second = getelementptr ptr, ptr %job, i64 1
  store ptr %code, ptr %job
  store ptr %words, ptr %second
"""
_UNPACK = """
  %second = getelementptr ptr, ptr %job, i64 1
  %code = load ptr, ptr %job
  %words = load ptr, ptr %second
  call void %code(ptr %words)
  ret void
"""


@dataclass(frozen=True)
class Pool:
    """`text` is a module in LLVM IR, which calls each of `functions` as `@name`."""

    functions: tuple[str, ...]
    text: str

    def bound_to(self, library: object) -> str:
        text = self.text
        for name in self.functions:
            text = text.replace(f"@{name}(", f"inttoptr (i64 {address_of(library, name)} to ptr)(")
        return text


def address_of(library: object, name: str) -> int:
    return ctypes.cast(getattr(library, name), ctypes.c_void_p).value or 0


# Intel's OpenMP, which PyTorch brings on Windows. The runtime chooses the number of threads.
INTEL_OPENMP = Pool(
    ("__kmpc_fork_call",),
    f"""
@where = private constant [23 x i8] c";unknown;unknown;0;0;;\\00"
@place = private global {{i32, i32, i32, i32, ptr}} {{i32 0, i32 2, i32 0, i32 0, ptr @where}}

define internal void @member(ptr %thread, ptr %bound, ptr %job) {{{_UNPACK}}}

{_START} {{{_PACK}
  call void (ptr, i32, ptr, ...) @__kmpc_fork_call(ptr @place, i32 1, ptr @member, ptr %job)
  ret void
}}
""",
)

# Grand Central Dispatch, on macOS. The null queue is DISPATCH_APPLY_AUTO.
DISPATCH = Pool(
    ("dispatch_apply_f",),
    f"""
define internal void @member(ptr %job, i64 %number) {{{_UNPACK}}}

{_START} {{{_PACK}
  %times = zext i32 %count to i64
  call void @dispatch_apply_f(i64 %times, ptr null, ptr %job, ptr @member)
  ret void
}}
""",
)

# The process's default pool on Windows. The caller works too, and alone if it gets no work object.
WINDOWS = Pool(
    (
        "CreateThreadpoolWork",
        "SubmitThreadpoolWork",
        "WaitForThreadpoolWorkCallbacks",
        "CloseThreadpoolWork",
    ),
    f"""
define internal void @member(ptr %instance, ptr %job, ptr %work) {{{_UNPACK}}}

{_START} {{
entry:{_PACK}
  %work = call ptr @CreateThreadpoolWork(ptr @member, ptr %job, ptr null)
  %is_refused = icmp eq ptr %work, null
  br i1 %is_refused, label %alone, label %each
each:
  %started = phi i32 [1, %entry], [%next, %submit]
  %is_full = icmp sge i32 %started, %count
  br i1 %is_full, label %join, label %submit
submit:
  call void @SubmitThreadpoolWork(ptr %work)
  %next = add i32 %started, 1
  br label %each
join:
  call void %code(ptr %words)
  call void @WaitForThreadpoolWorkCallbacks(ptr %work, i32 0)
  call void @CloseThreadpoolWork(ptr %work)
  ret void
alone:
  call void %code(ptr %words)
  ret void
}}
""",
)
