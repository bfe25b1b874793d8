// What Inductor's scalar loops use of its own prefix, which takes eight times as long to build against.
#include <algorithm>
#include <climits>
#include <cmath>
#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <limits>
#include <stdexcept>

#define TORCH_CHECK(condition, message) if (!(condition)) throw std::runtime_error(message)
#define inductor_cpu_throw_if_integer_div_error(flag)
static void* inductor_cpu_integer_div_error_flag;

namespace std {
template <class T> struct atomic { T value; };
}

namespace at {
struct Half {
  _Float16 value;
  Half() = default;
  Half(float x) : value(x) {}
  operator float() const { return value; }
};

struct BFloat16 {
  uint16_t bits;
  BFloat16() = default;
  BFloat16(float x) {
    uint32_t wide = __builtin_bit_cast(uint32_t, x);
    bits = x != x ? 0x7FC0 : (wide + 0x7FFF + (wide >> 16 & 1)) >> 16;
  }
  operator float() const { return __builtin_bit_cast(float, uint32_t(bits) << 16); }
};
}

namespace c10 {
template <class To, class From> To convert(From x) { return To(x); }
template <class T> T div_floor_integer(T a, T b) { return a / b - (a % b != 0 && (a < 0) != (b < 0)); }
}

template <class T> T max_propagate_nan(T a, T b) { return a != a || a > b ? a : b; }
template <class T> T min_propagate_nan(T a, T b) { return a != a || a < b ? a : b; }
template <class T> T floor_divide_integral(T a, T b) {
  TORCH_CHECK(b != 0, "ZeroDivisionError");
  return c10::div_floor_integer(a, b);
}
template <class T> T remainder_integral(T a, T b) { return a - b * floor_divide_integral(a, b); }
template <class T, class U> T mod(T a, U b) { return a % b; }
