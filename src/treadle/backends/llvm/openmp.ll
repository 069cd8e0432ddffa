; Runs a table on the threads of the process's OpenMP runtime. Those spin for milliseconds after a parallel region, so a
; pool of our own would have to share the cores with them. pool.py joins this to runner.ll and pool.ll.
;
; One run is one parallel region. Its first thread walks the table, and the others serve a pool that lasts for that run.

%Team = type {
  ptr,        ; 0 the table
  ptr,        ; 1 the slots
  ptr,        ; 2 the run's own pool
  i64,        ; 3 how many threads have joined
  i64         ; 4 whether the run has stopped
}

; As @run.
define i64 @run_on_team(ptr %table, ptr %slots) nounwind {
entry:
  ; The workers' scratch belongs to whoever has the lasting pool.
  %lasting = load ptr, ptr %table
  %is_ours = call i1 @take_pool(ptr %lasting)
  br i1 %is_ours, label %gather, label %alone
alone:
  %stop = call i64 @run(ptr %table, ptr %slots)
  ret i64 %stop
gather:
  %threads.at = getelementptr %Header, ptr %table, i64 0, i32 1
  %threads = load i64, ptr %threads.at
  %end = getelementptr %Pool, ptr null, i64 0, i32 6, i64 %threads
  %bytes = ptrtoint ptr %end to i64
  %pool = alloca i8, i64 %bytes, align 128
  call void @llvm.memset.p0.i64(ptr %pool, i8 0, i64 %bytes, i1 false)
  ; Its workers count as started. If the runtime gives fewer threads, those drain the empty seats.
  store i64 %threads, ptr %pool
  %team = alloca %Team, align 128
  %with_table = insertvalue %Team zeroinitializer, ptr %table, 0
  %with_slots = insertvalue %Team %with_table, ptr %slots, 1
  %with_pool = insertvalue %Team %with_slots, ptr %pool, 2
  store %Team %with_pool, ptr %team
  %parallel.at = getelementptr %Header, ptr %table, i64 0, i32 5
  %parallel = load ptr, ptr %parallel.at
  %count = trunc i64 %threads to i32
  call void %parallel(ptr @join_team, ptr %team, i32 %count, i32 0)
  call void @give_back_pool(ptr %lasting)
  %slot_count.at = getelementptr %Header, ptr %table, i64 0, i32 4
  %slot_count = load i64, ptr %slot_count.at
  %state = getelementptr i64, ptr %slots, i64 %slot_count
  %position = load i64, ptr %state
  ret i64 %position
}

define internal void @join_team(ptr %team) nounwind {
entry:
  %pool.at = getelementptr %Team, ptr %team, i64 0, i32 2
  %pool = load ptr, ptr %pool.at
  %joined.at = getelementptr %Team, ptr %team, i64 0, i32 3
  %has_stopped.at = getelementptr %Team, ptr %team, i64 0, i32 4
  %self = atomicrmw add ptr %joined.at, i64 1 monotonic
  %seat = getelementptr %Pool, ptr %pool, i64 0, i32 6, i64 %self
  %is_first = icmp eq i64 %self, 0
  br i1 %is_first, label %lead, label %watch
lead:
  %table = load ptr, ptr %team
  %slots.at = getelementptr %Team, ptr %team, i64 0, i32 1
  %slots = load ptr, ptr %slots.at
  call i64 @walk(ptr %table, ptr %slots, ptr %pool)
  store atomic i64 1, ptr %has_stopped.at release, align 8
  br label %done
watch:
  %seen = phi i64 [ 0, %entry ], [ %job, %work ], [ %seen, %spin ]
  %spins = phi i64 [ 1, %entry ], [ 1, %work ], [ %spins.next, %spin ]
  %range = load atomic i64, ptr %seat acquire, align 8
  %job = lshr i64 %range, 32
  %is_new = icmp ne i64 %job, %seen
  br i1 %is_new, label %work, label %spin
work:
  %threads.at = getelementptr %Seat, ptr %seat, i64 0, i32 5
  %threads = load atomic i64, ptr %threads.at monotonic, align 8
  call i64 @take_part(ptr %pool, i64 %self, i64 %threads, i64 %job)
  br label %watch
spin:
  call i1 @relax(i64 %spins)
  %spins.next = add i64 %spins, 1
  %has_stopped = load atomic i64, ptr %has_stopped.at acquire, align 8
  %goes_on = icmp eq i64 %has_stopped, 0
  br i1 %goes_on, label %watch, label %done
done:
  ret void
}
