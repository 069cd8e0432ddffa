// It is 0, but no compiler can know that. They rewrite floats as if they were real numbers, so that (x + c) - c becomes x
// and x * 0 becomes 0. Adding this to its bits hides a value from them. An exclusive or would not: two of them cancel.
var<private> hidden_zero: u32;
fn f32_of(bits: u32) -> f32 { return bitcast<f32>(bits + hidden_zero); }
fn hidden(x: f32) -> f32 { return f32_of(bitcast<u32>(x)); }

// Mesa 22 compares a widened integer with a constant as if it had no sign.
fn widened(x: i32) -> i64 { return i64(x) ^ i64(hidden_zero); }

// A compiler may assume that no float is NaN, but it cannot assume so of bits.
fn is_nan(x: f32) -> bool { return (bitcast<u32>(x) & 0x7FFFFFFFu) > 0x7F800000u; }

fn rounded_off(bits: u32, count: u32) -> u32 { return (bits + ((bits >> count) & 1u) + (1u << (count - 1u)) - 1u) >> count; }

// pack2x16float may round either way, and leaves what overflows open.
fn f16_from_f32(x: f32) -> u32 {
  let size = bitcast<u32>(x) & 0x7FFFFFFFu;
  let denormal = rounded_off((size & 0x7FFFFFu) | 0x800000u, u32(clamp(126 - i32(size >> 23u), 14, 25)));
  let finite = select(min(rounded_off(size - 0x38000000u, 13u), 0x7C00u), denormal, size < 0x38800000u);
  return select(finite, 0x7E00u, is_nan(x)) | ((bitcast<u32>(x) >> 16u) & 0x8000u);
}

// The significand so far and the places that are left, after up to 40 more places of a long division.
fn divided_on(state: vec2<u32>, divisor: u32) -> vec2<u32> {
  let places = min(state.y, 40u);
  return vec2(u32((u64(state.x) << places) % u64(divisor)), state.y - places);
}

// WGSL's % rounds the quotient, and so loses a large dividend's remainder altogether.
fn remainder(x: f32, y: f32) -> f32 {
  let sizes = bitcast<vec2<u32>>(vec2(x, y)) & vec2(0x7FFFFFFFu);
  if (sizes.x >= 0x7F800000u || sizes.y > 0x7F800000u || sizes.y == 0u) { return f32_of(0x7FC00000u); }
  if (sizes.x < sizes.y) { return x; }
  let exponents = max(sizes >> vec2(23u), vec2(1u));
  let digits = sizes - ((exponents - 1u) << vec2(23u));
  let d = digits.y;
  let early = divided_on(divided_on(divided_on(vec2(digits.x, exponents.x - exponents.y), d), d), d);
  let rest = divided_on(divided_on(divided_on(divided_on(early, d), d), d), d).x;
  let shift = min(countLeadingZeros(rest) - 8u, exponents.y - 1u);
  let size = select(((exponents.y - 1u - shift) << 23u) + (rest << shift), 0u, rest == 0u);
  return f32_of(size | (bitcast<u32>(x) & 0x80000000u));
}

// The word that starts `bits` into the first of two.
fn straddling(low: u32, high: u32, bits: u32) -> u32 { return (low >> bits) | ((high << 1u) << (31u - bits)); }
