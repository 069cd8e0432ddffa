; What an export's runtime calls of pool.ll. Each instance has a pool of its own, which ends with it.

define hidden void @${PREFIX}_share(ptr %pool, i64 %threads, ptr %kernel, ptr %arguments, ptr %scratches, i64 %tasks) nounwind {
  call void @run_job(i64 %threads, ptr %pool, ptr %kernel, ptr %arguments, ptr %scratches, i64 %tasks)
  ret void
}

; Offers each worker a job for no threads, which ends it, and waits for that.
define hidden void @${PREFIX}_stop_workers(ptr %pool) nounwind {
entry:
  %started = load i64, ptr %pool
  %job.at = getelementptr %Pool, ptr %pool, i64 0, i32 2
  %job.before = load i64, ptr %job.at
  %job = add i64 %job.before, 1
  %range = shl i64 %job, 32
  br label %test
test:
  %number = phi i64 [ 1, %entry ], [ %number.next, %close ]
  %is_worker = icmp ule i64 %number, %started
  br i1 %is_worker, label %dismiss, label %done
dismiss:
  %seat = getelementptr %Pool, ptr %pool, i64 0, i32 6, i64 %number
  %threads.at = getelementptr %Seat, ptr %seat, i64 0, i32 5
  %thread.at = getelementptr %Seat, ptr %seat, i64 0, i32 10
  %mutex = getelementptr %Seat, ptr %seat, i64 0, i32 11
  %condition = getelementptr %Seat, ptr %seat, i64 0, i32 12
  call void @lock(ptr %mutex)
  store atomic i64 0, ptr %threads.at monotonic, align 8
  store atomic i64 %range, ptr %seat seq_cst, align 8
  call void @send_signal(ptr %condition)
  call void @unlock(ptr %mutex)
  %thread = load ptr, ptr %thread.at
  %was_refused = icmp eq ptr %thread, null
  br i1 %was_refused, label %close, label %join
join:
  call void @join_thread(ptr %thread)
  br label %close
close:
  call void @close_condition(ptr %condition, ptr %mutex)
  %number.next = add i64 %number, 1
  br label %test
done:
  ret void
}
