; The thread pool, which runner.ll and exports hand their threaded calls to. pool.py fills in the names marked with a
; dollar sign, and adds the system's threads and locks.
;
; A threaded call is a job. Its tasks are grouped into at most 65535 units, and each thread taking part finds a
; contiguous range of them at its seat. A range is one word (job number: 32 bits, first unit: 16, end: 16), so one
; compare-and-swap claims a chunk: the owner's from the front, anyone else's from the back.
;
; The caller waits for units, never for threads, so a late worker just finds nothing left. A thread reads the job at a
; seat only after a claim there has succeeded: until it reports that chunk, the job cannot end or be replaced.

; What different threads write is kept 128 bytes apart: one cache line on Apple's cores, a prefetched pair on x86.
%Pool = type {
  i64,        ; 0 workers started; this and the next are first, because the child of a fork clears them
  i64,        ; 1 whether a caller has the pool
  i64,        ; 2 the latest job's number
  [13 x i64],
  i64,        ; 4 units that workers have finished, over all jobs
  [15 x i64],
  [0 x %Seat] ; 6 the caller's seat, then the workers'
}
%Seat = type {
  i64,        ; 0 the range
  ptr,        ; 1 kernel
  ptr,        ; 2 arguments
  ptr,        ; 3 each thread's scratch address
  i64,        ; 4 tasks in a unit
  i64,        ; 5 threads taking part; a job for none ends the worker
  [10 x i64],
  i64,        ; 7 whether the worker sleeps
  ptr,        ; 8 the pool
  i64,        ; 9 this seat's number
  i64,        ; 10 the thread, or 0 if the system refused it
  [14 x i64], ; 11 a mutex, with room for any system's
  [14 x i64]  ; 12 a condition variable
}

; Whether the pool was free. If so, it is now the caller's.
define internal i1 @take_pool(ptr %pool) nounwind {
  %is_taken.at = getelementptr %Pool, ptr %pool, i64 0, i32 1
  %was_taken = atomicrmw xchg ptr %is_taken.at, i64 1 acquire
  %was_free = icmp eq i64 %was_taken, 0
  ret i1 %was_free
}

define internal void @give_back_pool(ptr %pool) nounwind {
  %is_taken.at = getelementptr %Pool, ptr %pool, i64 0, i32 1
  store atomic i64 0, ptr %is_taken.at release, align 8
  ret void
}

; The caller's side of a job: hand out the ranges, wake the sleepers, work, and wait for the chunks that others took.
define internal void @run_job(i64 %most, ptr %pool, ptr %kernel, ptr %arguments, ptr %scratches, i64 %tasks) nounwind {
entry:
  %last_task = sub i64 %tasks, 1
  %grain.less = udiv i64 %last_task, 65535
  %grain = add i64 %grain.less, 1
  %last_unit = udiv i64 %last_task, %grain
  %units = add i64 %last_unit, 1
  %threads = call i64 @llvm.umin.i64(i64 %most, i64 %units)
  call void @start_workers(ptr %pool, i64 %threads)
  %job.at = getelementptr %Pool, ptr %pool, i64 0, i32 2
  %job.before = load i64, ptr %job.at
  %job.wide = add i64 %job.before, 1
  %job = and i64 %job.wide, 4294967295
  store i64 %job, ptr %job.at
  %job.bits = shl i64 %job, 32
  %finished.at = getelementptr %Pool, ptr %pool, i64 0, i32 4
  %finished.before = load atomic i64, ptr %finished.at monotonic, align 8
  br label %offer
offer:
  %k = phi i64 [ 0, %entry ], [ %k.next, %offer ]
  %first = phi i64 [ 0, %entry ], [ %end, %offer ]
  %k.next = add i64 %k, 1
  %end.scaled = mul i64 %units, %k.next
  %end = udiv i64 %end.scaled, %threads
  %first.bits = shl i64 %first, 16
  %bounds = or i64 %first.bits, %end
  %range = or i64 %job.bits, %bounds
  %seat = getelementptr %Pool, ptr %pool, i64 0, i32 6, i64 %k
  %kernel.at = getelementptr %Seat, ptr %seat, i64 0, i32 1
  store ptr %kernel, ptr %kernel.at
  %arguments.at = getelementptr %Seat, ptr %seat, i64 0, i32 2
  store ptr %arguments, ptr %arguments.at
  %scratches.at = getelementptr %Seat, ptr %seat, i64 0, i32 3
  store ptr %scratches, ptr %scratches.at
  %grain.at = getelementptr %Seat, ptr %seat, i64 0, i32 4
  store i64 %grain, ptr %grain.at
  %threads.at = getelementptr %Seat, ptr %seat, i64 0, i32 5
  store atomic i64 %threads, ptr %threads.at monotonic, align 8
  store atomic i64 %range, ptr %seat release, align 8
  %is_offered = icmp eq i64 %k.next, %threads
  br i1 %is_offered, label %offered, label %offer
offered:
  ; Pairs with @sleep: either the worker sees its range, or the caller sees that it sleeps.
  fence seq_cst
  br label %rouse
rouse:
  %worker = phi i64 [ 1, %offered ], [ %worker.next, %rouse ]
  %worker.seat = getelementptr %Pool, ptr %pool, i64 0, i32 6, i64 %worker
  call void @wake(ptr %worker.seat)
  %worker.next = add i64 %worker, 1
  %is_roused = icmp uge i64 %worker.next, %threads
  br i1 %is_roused, label %work, label %rouse
work:
  %own = call i64 @take_part(ptr %pool, i64 0, i64 %threads, i64 %job)
  %others = sub i64 %units, %own
  %goal = add i64 %finished.before, %others
  br label %wait
wait:
  %spins = phi i64 [ 1, %work ], [ %spins.next, %spin ]
  %finished = load atomic i64, ptr %finished.at acquire, align 8
  %is_finished = icmp eq i64 %finished, %goal
  br i1 %is_finished, label %done, label %spin
spin:
  call i1 @relax(i64 %spins)
  %spins.next = add i64 %spins, 1
  br label %wait
done:
  ret void
}

; Drains a thread's own seat, then each other seat in turn. Returns how many units it ran. A worker also reports them
; after each seat, so that the caller does not wait while it looks for more.
define internal i64 @take_part(ptr %pool, i64 %self, i64 %threads, i64 %job) nounwind {
entry:
  %finished.at = getelementptr %Pool, ptr %pool, i64 0, i32 4
  %is_worker = icmp ne i64 %self, 0
  br label %visit
visit:
  %step = phi i64 [ 0, %entry ], [ %step.next, %visited ]
  %total = phi i64 [ 0, %entry ], [ %total.next, %visited ]
  %unwrapped = add i64 %self, %step
  %number = urem i64 %unwrapped, %threads
  %seat = getelementptr %Pool, ptr %pool, i64 0, i32 6, i64 %number
  %is_own = icmp eq i64 %step, 0
  %units = call i64 @drain(ptr %seat, i64 %self, i1 %is_own, i64 %job)
  %has_run = icmp ne i64 %units, 0
  %must_report = and i1 %is_worker, %has_run
  br i1 %must_report, label %report, label %visited
report:
  atomicrmw add ptr %finished.at, i64 %units release
  br label %visited
visited:
  %total.next = add i64 %total, %units
  %step.next = add i64 %step, 1
  %is_last = icmp uge i64 %step.next, %threads
  br i1 %is_last, label %done, label %visit
done:
  ret i64 %total.next
}

; Claims and runs chunks of one seat's range until none is left. Returns how many units it ran. A chunk is a third of
; what remains: few claims while there is much, and an even finish.
define internal i64 @drain(ptr %seat, i64 %self, i1 %is_own, i64 %job) nounwind {
entry:
  br label %look
look:
  %total = phi i64 [ 0, %entry ], [ %total, %claim ], [ %total.next, %perform ]
  %range = load atomic i64, ptr %seat monotonic, align 8
  %range.job = lshr i64 %range, 32
  %first.high = lshr i64 %range, 16
  %first = and i64 %first.high, 65535
  %end = and i64 %range, 65535
  %left = sub i64 %end, %first
  %is_this_job = icmp eq i64 %range.job, %job
  %is_any_left = icmp ne i64 %left, 0
  %is_open = and i1 %is_this_job, %is_any_left
  br i1 %is_open, label %claim, label %done
claim:
  %left.rounded = add i64 %left, 2
  %size = udiv i64 %left.rounded, 3
  %size.bits = shl i64 %size, 16
  %without_front = add i64 %range, %size.bits
  %without_back = sub i64 %range, %size
  %rest = select i1 %is_own, i64 %without_front, i64 %without_back
  %outcome = cmpxchg ptr %seat, i64 %range, i64 %rest acquire monotonic
  %is_claimed = extractvalue { i64, i1 } %outcome, 1
  br i1 %is_claimed, label %perform, label %look
perform:
  %kernel.at = getelementptr %Seat, ptr %seat, i64 0, i32 1
  %kernel = load ptr, ptr %kernel.at
  %arguments.at = getelementptr %Seat, ptr %seat, i64 0, i32 2
  %arguments = load ptr, ptr %arguments.at
  %scratches.at = getelementptr %Seat, ptr %seat, i64 0, i32 3
  %scratches = load ptr, ptr %scratches.at
  %scratch.at = getelementptr ptr, ptr %scratches, i64 %self
  %scratch = load ptr, ptr %scratch.at
  %grain.at = getelementptr %Seat, ptr %seat, i64 0, i32 4
  %grain = load i64, ptr %grain.at
  %back = sub i64 %end, %size
  %start.unit = select i1 %is_own, i64 %first, i64 %back
  %stop.unit = add i64 %start.unit, %size
  %start = mul i64 %start.unit, %grain
  %stop = mul i64 %stop.unit, %grain
  call i64 %kernel(ptr %arguments, i64 %start, i64 %stop, ptr %scratch)
  %total.next = add i64 %total, %size
  br label %look
done:
  ret i64 %total
}

; Starts workers until there are enough for a job. If the system refuses one, the others drain its seat.
define internal void @start_workers(ptr %pool, i64 %threads) nounwind {
entry:
  br label %test
test:
  %started = load i64, ptr %pool
  %number = add i64 %started, 1
  %is_needed = icmp ult i64 %number, %threads
  br i1 %is_needed, label %start, label %done
start:
  ; After a fork the seat is as the parent's worker left it, so every field that a worker reads first is set.
  %seat = getelementptr %Pool, ptr %pool, i64 0, i32 6, i64 %number
  store i64 0, ptr %seat
  %sleeps.at = getelementptr %Seat, ptr %seat, i64 0, i32 7
  store i64 0, ptr %sleeps.at
  %pool.at = getelementptr %Seat, ptr %seat, i64 0, i32 8
  store ptr %pool, ptr %pool.at
  %number.at = getelementptr %Seat, ptr %seat, i64 0, i32 9
  store i64 %number, ptr %number.at
  %thread.at = getelementptr %Seat, ptr %seat, i64 0, i32 10
  %mutex = getelementptr %Seat, ptr %seat, i64 0, i32 11
  %condition = getelementptr %Seat, ptr %seat, i64 0, i32 12
  call void @open_condition(ptr %condition, ptr %mutex)
  %thread = call ptr @start_thread(ptr @serve, ptr %seat)
  store ptr %thread, ptr %thread.at
  store i64 %number, ptr %pool
  br label %test
done:
  ret void
}

; A worker's life: take part in each job that appears at its seat, spin for a while after it, and then sleep.
define internal ptr @serve(ptr %seat) nounwind {
entry:
  %threads.at = getelementptr %Seat, ptr %seat, i64 0, i32 5
  %pool.at = getelementptr %Seat, ptr %seat, i64 0, i32 8
  %pool = load ptr, ptr %pool.at
  %self.at = getelementptr %Seat, ptr %seat, i64 0, i32 9
  %self = load i64, ptr %self.at
  br label %idle
idle:
  %seen = phi i64 [ 0, %entry ], [ %job, %work ], [ %seen, %rest ]
  %since = call i64 @nanoseconds()
  br label %watch
watch:
  %spins = phi i64 [ 1, %idle ], [ %spins.next, %spin ], [ %spins.next, %time ]
  %range = load atomic i64, ptr %seat acquire, align 8
  %job = lshr i64 %range, 32
  %is_new = icmp ne i64 %job, %seen
  br i1 %is_new, label %read, label %spin
read:
  %threads = load atomic i64, ptr %threads.at monotonic, align 8
  %is_dismissed = icmp eq i64 %threads, 0
  br i1 %is_dismissed, label %done, label %work
work:
  call i64 @take_part(ptr %pool, i64 %self, i64 %threads, i64 %job)
  br label %idle
spin:
  %has_yielded = call i1 @relax(i64 %spins)
  %spins.next = add i64 %spins, 1
  br i1 %has_yielded, label %time, label %watch
time:
  %now = call i64 @nanoseconds()
  %waited = sub i64 %now, %since
  %is_long = icmp ugt i64 %waited, $SPIN_NANOSECONDS
  br i1 %is_long, label %rest, label %watch
rest:
  call void @sleep(ptr %seat, i64 %seen)
  br label %idle
done:
  ret ptr null
}

; Returns once the seat holds a job other than the one seen.
define internal void @sleep(ptr %seat, i64 %seen) nounwind {
entry:
  %sleeps.at = getelementptr %Seat, ptr %seat, i64 0, i32 7
  %mutex = getelementptr %Seat, ptr %seat, i64 0, i32 11
  %condition = getelementptr %Seat, ptr %seat, i64 0, i32 12
  call void @lock(ptr %mutex)
  store atomic i64 1, ptr %sleeps.at seq_cst, align 8
  br label %test
test:
  %range = load atomic i64, ptr %seat seq_cst, align 8
  %job = lshr i64 %range, 32
  %is_new = icmp ne i64 %job, %seen
  br i1 %is_new, label %woken, label %wait
wait:
  call void @await_signal(ptr %condition, ptr %mutex)
  br label %test
woken:
  store atomic i64 0, ptr %sleeps.at monotonic, align 8
  call void @unlock(ptr %mutex)
  ret void
}

; Passing through the mutex shows that the worker is waiting. The caller only tries it, since the worker may have been
; descheduled while holding it; a worker caught just as it falls asleep sits out this job and wakes for the next.
define internal void @wake(ptr %seat) nounwind {
entry:
  %sleeps.at = getelementptr %Seat, ptr %seat, i64 0, i32 7
  %mutex = getelementptr %Seat, ptr %seat, i64 0, i32 11
  %condition = getelementptr %Seat, ptr %seat, i64 0, i32 12
  %sleeps = load atomic i64, ptr %sleeps.at monotonic, align 8
  %is_asleep = icmp ne i64 %sleeps, 0
  br i1 %is_asleep, label %try, label %done
try:
  %is_held = call i1 @try_lock(ptr %mutex)
  br i1 %is_held, label %release, label %signal
release:
  call void @unlock(ptr %mutex)
  br label %signal
signal:
  call void @send_signal(ptr %condition)
  br label %done
done:
  ret void
}

; One turn of a spin. Now and then it offers the core to other threads, and then returns true.
define internal i1 @relax(i64 %spins) nounwind {
entry:
  call void $PAUSE
  %phase = urem i64 %spins, $SPINS_PER_YIELD
  %must_yield = icmp eq i64 %phase, 0
  br i1 %must_yield, label %yield, label %done
yield:
  call void @yield_core()
  br label %done
done:
  ret i1 %must_yield
}
