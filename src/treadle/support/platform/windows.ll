; Threads, locks and the clock on Windows. posix.ll defines the same functions.

declare ptr @CreateThread(ptr, i64, ptr, ptr, i32, ptr)
declare i32 @WaitForSingleObject(ptr, i32)
declare i32 @CloseHandle(ptr)
declare i32 @SwitchToThread()
declare void @InitializeSRWLock(ptr)
declare void @AcquireSRWLockExclusive(ptr)
declare i8 @TryAcquireSRWLockExclusive(ptr)
declare void @ReleaseSRWLockExclusive(ptr)
declare void @InitializeConditionVariable(ptr)
declare i32 @SleepConditionVariableSRW(ptr, ptr, i32, i32)
declare void @WakeConditionVariable(ptr)
declare i32 @QueryPerformanceCounter(ptr)
declare i32 @QueryPerformanceFrequency(ptr)

; Null if the system refuses.
define internal ptr @start_thread(ptr %function, ptr %argument) nounwind {
  %thread = call ptr @CreateThread(ptr null, i64 0, ptr %function, ptr %argument, i32 0, ptr null)
  ret ptr %thread
}

; A time of -1 is INFINITE, here and below.
define internal void @join_thread(ptr %thread) nounwind {
  call i32 @WaitForSingleObject(ptr %thread, i32 -1)
  call i32 @CloseHandle(ptr %thread)
  ret void
}

define internal void @yield_core() nounwind {
  call i32 @SwitchToThread()
  ret void
}

define internal void @open_condition(ptr %condition, ptr %mutex) nounwind {
  call void @InitializeSRWLock(ptr %mutex)
  call void @InitializeConditionVariable(ptr %condition)
  ret void
}

; Neither holds anything to give back.
define internal void @close_condition(ptr %condition, ptr %mutex) nounwind {
  ret void
}

define internal void @lock(ptr %mutex) nounwind {
  call void @AcquireSRWLockExclusive(ptr %mutex)
  ret void
}

define internal i1 @try_lock(ptr %mutex) nounwind {
  %outcome = call i8 @TryAcquireSRWLockExclusive(ptr %mutex)
  %is_held = icmp ne i8 %outcome, 0
  ret i1 %is_held
}

define internal void @unlock(ptr %mutex) nounwind {
  call void @ReleaseSRWLockExclusive(ptr %mutex)
  ret void
}

define internal void @await_signal(ptr %condition, ptr %mutex) nounwind {
  call i32 @SleepConditionVariableSRW(ptr %condition, ptr %mutex, i32 -1, i32 0)
  ret void
}

define internal void @send_signal(ptr %condition) nounwind {
  call void @WakeConditionVariable(ptr %condition)
  ret void
}

; Whole seconds are scaled apart from the rest, so that the product cannot overflow.
define internal i64 @nanoseconds() nounwind {
  %word = alloca i64
  call i32 @QueryPerformanceFrequency(ptr %word)
  %rate = load i64, ptr %word
  call i32 @QueryPerformanceCounter(ptr %word)
  %ticks = load i64, ptr %word
  %seconds = udiv i64 %ticks, %rate
  %rest = urem i64 %ticks, %rate
  %whole = mul i64 %seconds, 1000000000
  %scaled = mul i64 %rest, 1000000000
  %fraction = udiv i64 %scaled, %rate
  %sum = add i64 %whole, %fraction
  ret i64 %sum
}
