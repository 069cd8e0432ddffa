"""Why a value was stored. Fusion notes one of these wherever it turns an alternative down."""

from enum import Enum


class Reason(Enum):
    # It has to be in memory.
    RESULT = "It is a result of the plan, or of a loop's body."
    CONTIGUOUS = "A contiguous of it, written by you or added by a pass, asks for it to be stored."
    CALL_OPERAND = "A loop, an allreduce or a custom kernel reads it, and nothing fuses into those."
    WRITTEN_BASE = "A slice update or a scatter writes into it, so it must be in memory first."
    COPIED = "It is copied to another device, so it must be in memory first."
    BARRIER = "This op is a barrier: its result is always stored."
    CALL_RESULT = "It is a result of a loop, an allreduce or a custom kernel."

    # It may not be fused.
    FULL = "Not inlined: its reader's stage already has as many ops, or as intricate an index, as one may."
    MANY_BUFFERS = "Not fused: its reader's kernel already has as many buffers as the device lets a kernel take."
    REDUCTION_IN_REDUCTION = "Not inlined: it is read inside another reduction, and a stage has only one."
    REDUCTION_GUARDED = "Not inlined: it is read through padding, a concatenation or a gather, where no reduction runs."
    READER_REDUCES = "Not inlined: its reader's stage has a reduction already, or is a barrier that takes none."
    ISOLATED = "Not fused: with it, its reader's kernel could not take its rows in blocks."
    NEEDED_EARLIER = "Not computed by its first reader: it must be in memory before that kernel runs."
    NO_OUTPUTS = "Not computed by its first reader: others need it too, and that kernel can store nothing else."
    NO_STAGES = "Not staged: its first reader is a matrix product or a barrier, whose kernel takes no stages."
    OTHER_LOOPS = "Not staged: its uses do not share the loops in which its reader's kernel stages values."
    TOO_LARGE = "Not staged: its rows do not fit in the cache that is left for staging."
    PCONTIG = "Not computed in its readers: PCONTIG=0 turns fusion across matrix products off."
    LONG_ROWS = "Not computed in its readers: the product's rows cannot be taken in blocks, and are too long to stage."
    ESCAPES = (
        "Not computed in its readers: the product, or something made from it, is a result, meets a barrier, goes "
        "through a slice or padding, or is combined with too many other products."
    )
    NO_SHARED_LOOP = "Not computed in its readers: one of them has no loop in which a tile of it could be staged."
    GUARDED = "Not computed in its readers: it is read through padding or a gather, or by a stage that is full."

    # Fusing it does not pay.
    REDUCTION_SHARED = "Not inlined: it has several uses, and each would repeat its reduction."
    REDUCTION_BROADCAST = "Not inlined: it is broadcast, so its reduction would be repeated for every copy."
    MERGED_AXES = "Not inlined: a reshape merges its axes, which leaves no loop to stage the product that it reads."
    CONTRACTION_IN_STAGES = "Not inlined: it is a matrix product, and its reader's kernel has staged other values."
    NO_THREADS = "Not fused: the loops that it shares with its reader are too short to keep the threads busy."
    MANY_PIECES = "Not inlined: every piece of a concatenation is evaluated for every element, and these cost too much."
    FACTOR = "Not inlined: it is a factor of a matrix product, which would compute each element many times."
    MANY_USES = "Not inlined: it has too many uses."
    COSTLY = "Not inlined: computing it again for each use costs more than writing it once and reading it back."
    EPILOGUE = "Not staged: it follows a matrix product, and is best computed while the sums are in registers."
    STREAMS = "Not staged: it is a large matrix times a vector, which reads several rows at once in its own kernel."
    LOOP_ORDER = "Not staged: that would move its reader's innermost loop outwards, and lose the vector lanes."
    FITS_IN_CACHE = "Not computed in its readers: the product is small enough to stay in cache. PCONTIG=2 lifts this."
    NARROW = "Not computed in its readers: the product is not enough larger than its factors. PCONTIG=2 lifts this."
    NOT_WORTH_REPEATING = "Not computed in its readers: there are several, and repeating the product costs too much."
    NOT_REDUCED = "Not computed in its readers: one of them reduces nothing, so staging would save no memory."
