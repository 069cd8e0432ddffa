; The native runner, which walks a table of calls. pool.py describes the table, fills in the names marked with a dollar
; sign, and joins this to pool.ll.

%Header = type {
  ptr,        ; 0 the pool
  i64,        ; 1 the most threads to use
  ptr,        ; 2 each thread's scratch address, for whoever has the pool
  i64,        ; 3 the most arguments of one call
  i64,        ; 4 how many slots there are
  ptr         ; 5 for openmp.ll, the function that starts a parallel region
}
; Each run has its own frame: the slots, and then this.
%State = type {
  i64,        ; 0 where to start, in bytes from the table's own start
  i64,        ; 1 when a loop is to pause, or 0
  ptr         ; 2 the calling thread's scratch
}
%Call = type {
  i64,        ; 0 opcode
  ptr,        ; 1 kernel
  i64,        ; 2 which argument points to the fault flag, or -1
  i64,        ; 3 the number of arguments
  [0 x { i64, i64 }]  ; 4 each one's slot and addend
}
; A loop is ENTER, its body, and NEXT. Its counter is a slot, and its bound the slot after that.
%Jump = type {
  i64,        ; 0 opcode
  i64,        ; 1 where to go: to NEXT, or back to the body
  i64,        ; 2 the counter's slot
  i64,        ; 3 the slot of the address of a bool that must be true to go on, or -1
  i64         ; 4 what to add to that address
}

; Runs the table's instructions, and returns where it stopped: at the end, at a call that faulted, at one that Python
; must make, or at a loop that pauses. The frame says so too.
define i64 @run(ptr %table, ptr %slots) nounwind {
  %pool = load ptr, ptr %table
  %stop = call i64 @walk(ptr %table, ptr %slots, ptr %pool)
  ret i64 %stop
}

define internal i64 @walk(ptr %table, ptr %slots, ptr %pool) nounwind {
entry:
  %room.at = getelementptr %Header, ptr %table, i64 0, i32 3
  %room = load i64, ptr %room.at
  %arguments = alloca i64, i64 %room
  %slot_count.at = getelementptr %Header, ptr %table, i64 0, i32 4
  %slot_count = load i64, ptr %slot_count.at
  %state = getelementptr i64, ptr %slots, i64 %slot_count
  %deadline.at = getelementptr %State, ptr %state, i64 0, i32 1
  %scratch.at = getelementptr %State, ptr %state, i64 0, i32 2
  %scratch = load ptr, ptr %scratch.at
  %start = load i64, ptr %state
  %first = getelementptr i8, ptr %table, i64 %start
  br label %decode
decode:
  %call = phi ptr [ %first, %entry ], [ %following, %advance ], [ %target, %enter ], [ %target, %repeat ],
                  [ %after, %next ], [ %after, %condition ]
  %opcode = load i64, ptr %call
  switch i64 %opcode, label %leave [ i64 $CALL, label %prepare
                                     i64 $THREADED_CALL, label %prepare
                                     i64 $ENTER, label %jump
                                     i64 $NEXT, label %jump ]
jump:
  %after = getelementptr %Jump, ptr %call, i64 1
  %place.at = getelementptr %Jump, ptr %call, i64 0, i32 1
  %place = load i64, ptr %place.at
  %target = getelementptr i8, ptr %table, i64 %place
  %slot.at = getelementptr %Jump, ptr %call, i64 0, i32 2
  %slot = load i64, ptr %slot.at
  %counter.at = getelementptr i64, ptr %slots, i64 %slot
  %is_entering = icmp eq i64 %opcode, $ENTER
  br i1 %is_entering, label %enter, label %next
enter:
  store i64 -1, ptr %counter.at
  br label %decode
next:
  %counter = load i64, ptr %counter.at
  %counter.next = add i64 %counter, 1
  %bound.at = getelementptr i64, ptr %counter.at, i64 1
  %bound = load i64, ptr %bound.at
  %is_below = icmp slt i64 %counter.next, %bound
  br i1 %is_below, label %below, label %decode
below:
  %base.slot.at = getelementptr %Jump, ptr %call, i64 0, i32 3
  %base.slot = load i64, ptr %base.slot.at
  %has_condition = icmp sge i64 %base.slot, 0
  br i1 %has_condition, label %condition, label %clock
condition:
  %base.at = getelementptr ptr, ptr %slots, i64 %base.slot
  %base = load ptr, ptr %base.at
  %addend.at = getelementptr %Jump, ptr %call, i64 0, i32 4
  %addend = load i64, ptr %addend.at
  %truth.at = getelementptr i8, ptr %base, i64 %addend
  %truth = load i8, ptr %truth.at
  %holds = icmp ne i8 %truth, 0
  br i1 %holds, label %clock, label %decode
clock:
  ; Python gets a turn now and then, to see Ctrl-C and to report progress.
  %now = call i64 @nanoseconds()
  %known = load i64, ptr %deadline.at
  %is_first = icmp eq i64 %known, 0
  %later = add i64 %now, $PAUSE_NANOSECONDS
  %deadline = select i1 %is_first, i64 %later, i64 %known
  store i64 %deadline, ptr %deadline.at
  %is_late = icmp sgt i64 %now, %deadline
  br i1 %is_late, label %leave, label %repeat
repeat:
  store i64 %counter.next, ptr %counter.at
  br label %decode
prepare:
  %following = call ptr @fill_arguments(ptr %call, ptr %slots, ptr %arguments)
  %kernel.at = getelementptr %Call, ptr %call, i64 0, i32 1
  %kernel = load ptr, ptr %kernel.at
  %is_threaded = icmp eq i64 %opcode, $THREADED_CALL
  br i1 %is_threaded, label %count, label %alone
count:
  %tasks = call i64 %kernel(ptr %arguments, i64 0, i64 0, ptr %scratch)
  %is_shared = icmp sgt i64 %tasks, 1
  br i1 %is_shared, label %ask, label %alone
ask:
  ; If another caller has the pool, this kernel runs on this thread alone.
  %is_ours = call i1 @take_pool(ptr %pool)
  br i1 %is_ours, label %share, label %alone
share:
  %scratches.at = getelementptr %Header, ptr %table, i64 0, i32 2
  %scratches = load ptr, ptr %scratches.at
  store ptr %scratch, ptr %scratches
  %most.at = getelementptr %Header, ptr %table, i64 0, i32 1
  %most = load i64, ptr %most.at
  call void @run_job(i64 %most, ptr %pool, ptr %kernel, ptr %arguments, ptr %scratches, i64 %tasks)
  call void @give_back_pool(ptr %pool)
  br label %called
alone:
  call i64 %kernel(ptr %arguments, i64 0, i64 9223372036854775807, ptr %scratch)
  br label %called
called:
  %fault.at = getelementptr %Call, ptr %call, i64 0, i32 2
  %fault = load i64, ptr %fault.at
  %may_fault = icmp sge i64 %fault, 0
  br i1 %may_fault, label %check, label %advance
check:
  %flag.at.at = getelementptr ptr, ptr %arguments, i64 %fault
  %flag.at = load ptr, ptr %flag.at.at
  %flag = load i64, ptr %flag.at
  %has_faulted = icmp ne i64 %flag, 0
  br i1 %has_faulted, label %leave, label %advance
advance:
  br label %decode
leave:
  %here = ptrtoint ptr %call to i64
  %origin = ptrtoint ptr %table to i64
  %offset = sub i64 %here, %origin
  store i64 %offset, ptr %state
  ret i64 %offset
}

; arguments[k] = slots[slot] + addend. Returns the instruction after the call.
define internal ptr @fill_arguments(ptr %call, ptr %slots, ptr %arguments) nounwind {
entry:
  %count.at = getelementptr %Call, ptr %call, i64 0, i32 3
  %count = load i64, ptr %count.at
  br label %test
test:
  %k = phi i64 [ 0, %entry ], [ %k.next, %fill ]
  %pair = getelementptr %Call, ptr %call, i64 0, i32 4, i64 %k
  %is_more = icmp slt i64 %k, %count
  br i1 %is_more, label %fill, label %filled
fill:
  %slot = load i64, ptr %pair
  %addend.at = getelementptr i64, ptr %pair, i64 1
  %addend = load i64, ptr %addend.at
  %base.at = getelementptr i64, ptr %slots, i64 %slot
  %base = load i64, ptr %base.at
  %argument = add i64 %base, %addend
  %argument.at = getelementptr i64, ptr %arguments, i64 %k
  store i64 %argument, ptr %argument.at
  %k.next = add i64 %k, 1
  br label %test
filled:
  ret ptr %pair
}
