; A kernel that reads the clock before and after each call. stopwatch.py lays out its memory.

%Log = type {
  i64,                     ; 0 when the current call began
  i64,                     ; 1 laps kept
  i64,                     ; 2 room for laps
  ptr                      ; 3 the laps: call, start, nanoseconds
}
%Total = type {
  i64,                     ; 0 the call's number
  i64,                     ; 1 how often it ran
  i64                      ; 2 nanoseconds in all
}

; Its arguments are the log, and then the total of the call that has just ended, or the log again before a call.
define i64 @stamp(ptr %arguments, i64 %first, i64 %end, ptr %scratch) nounwind {
entry:
  %now = call i64 @nanoseconds()
  %log = load ptr, ptr %arguments
  %total.at = getelementptr ptr, ptr %arguments, i64 1
  %total = load ptr, ptr %total.at
  %is_before = icmp eq ptr %total, %log
  br i1 %is_before, label %before, label %after
before:
  store i64 %now, ptr %log
  ret i64 1
after:
  %start = load i64, ptr %log
  %taken = sub i64 %now, %start
  %count.at = getelementptr %Total, ptr %total, i64 0, i32 1
  %count = load i64, ptr %count.at
  %count.next = add i64 %count, 1
  store i64 %count.next, ptr %count.at
  %sum.at = getelementptr %Total, ptr %total, i64 0, i32 2
  %sum = load i64, ptr %sum.at
  %sum.next = add i64 %sum, %taken
  store i64 %sum.next, ptr %sum.at
  %kept.at = getelementptr %Log, ptr %log, i64 0, i32 1
  %kept = load i64, ptr %kept.at
  %room.at = getelementptr %Log, ptr %log, i64 0, i32 2
  %room = load i64, ptr %room.at
  %has_room = icmp slt i64 %kept, %room
  br i1 %has_room, label %keep, label %done
keep:
  %laps.at = getelementptr %Log, ptr %log, i64 0, i32 3
  %laps = load ptr, ptr %laps.at
  %lap = getelementptr [3 x i64], ptr %laps, i64 %kept
  %number = load i64, ptr %total
  store i64 %number, ptr %lap
  %start.at = getelementptr i64, ptr %lap, i64 1
  store i64 %start, ptr %start.at
  %taken.at = getelementptr i64, ptr %lap, i64 2
  store i64 %taken, ptr %taken.at
  %kept.next = add i64 %kept, 1
  store i64 %kept.next, ptr %kept.at
  br label %done
done:
  ret i64 1
}
