; Threads, locks and the clock on Linux and macOS. windows.ll defines the same functions.

declare i32 @pthread_create(ptr, ptr, ptr, ptr)
declare i32 @pthread_join(ptr, ptr)
declare i32 @pthread_mutex_init(ptr, ptr)
declare i32 @pthread_mutex_lock(ptr)
declare i32 @pthread_mutex_trylock(ptr)
declare i32 @pthread_mutex_unlock(ptr)
declare i32 @pthread_mutex_destroy(ptr)
declare i32 @pthread_cond_init(ptr, ptr)
declare i32 @pthread_cond_wait(ptr, ptr)
declare i32 @pthread_cond_signal(ptr)
declare i32 @pthread_cond_destroy(ptr)
declare i32 @sched_yield()
declare i32 @clock_gettime(i32, ptr)

; Null if the system refuses.
define internal ptr @start_thread(ptr %function, ptr %argument) nounwind {
  %thread.at = alloca ptr
  %error = call i32 @pthread_create(ptr %thread.at, ptr null, ptr %function, ptr %argument)
  %thread = load ptr, ptr %thread.at
  %has_started = icmp eq i32 %error, 0
  %result = select i1 %has_started, ptr %thread, ptr null
  ret ptr %result
}

define internal void @join_thread(ptr %thread) nounwind {
  call i32 @pthread_join(ptr %thread, ptr null)
  ret void
}

define internal void @yield_core() nounwind {
  call i32 @sched_yield()
  ret void
}

define internal void @open_condition(ptr %condition, ptr %mutex) nounwind {
  call i32 @pthread_mutex_init(ptr %mutex, ptr null)
  call i32 @pthread_cond_init(ptr %condition, ptr null)
  ret void
}

define internal void @close_condition(ptr %condition, ptr %mutex) nounwind {
  call i32 @pthread_cond_destroy(ptr %condition)
  call i32 @pthread_mutex_destroy(ptr %mutex)
  ret void
}

define internal void @lock(ptr %mutex) nounwind {
  call i32 @pthread_mutex_lock(ptr %mutex)
  ret void
}

define internal i1 @try_lock(ptr %mutex) nounwind {
  %error = call i32 @pthread_mutex_trylock(ptr %mutex)
  %is_held = icmp eq i32 %error, 0
  ret i1 %is_held
}

define internal void @unlock(ptr %mutex) nounwind {
  call i32 @pthread_mutex_unlock(ptr %mutex)
  ret void
}

define internal void @await_signal(ptr %condition, ptr %mutex) nounwind {
  call i32 @pthread_cond_wait(ptr %condition, ptr %mutex)
  ret void
}

define internal void @send_signal(ptr %condition) nounwind {
  call i32 @pthread_cond_signal(ptr %condition)
  ret void
}

define internal i64 @nanoseconds() nounwind {
  %time = alloca { i64, i64 }
  call i32 @clock_gettime(i32 $CLOCK_MONOTONIC, ptr %time)
  %seconds = load i64, ptr %time
  %fraction.at = getelementptr i64, ptr %time, i64 1
  %fraction = load i64, ptr %fraction.at
  %whole = mul i64 %seconds, 1000000000
  %sum = add i64 %whole, %fraction
  ret i64 %sum
}
