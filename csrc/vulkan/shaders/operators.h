// The elementwise operators, as expressions of up to four operands. One that is left out is 1.
#pragma once

// clang-format off
#define FLASH_ANY_TYPE_OPERATORS(X)                                   \
  X(Copy, a)                                                          \
  X(Fill, b)                                                          \
  X(Zero, 0)                                                          \
  X(Add, a + c * b)                                                   \
  X(Sub, a - c * b)                                                   \
  X(Mul, a * b)                                                       \
  X(AddProduct, a + d * b * c)                                        \
  X(Neg, -a)                                                          \
  X(Abs, abs(a))                                                      \
  X(Sign, real(a > 0) - real(a < 0))                                  \
  X(Maximum, larger(a, b))                                            \
  X(Minimum, smaller(a, b))                                           \
  X(Clamp, smaller(larger(a, b), c))                                  \
  X(Relu, a <= 0 ? real(0) : a)                                       \
  X(ThresholdBackward, b <= c ? real(0) : a)                          \
  X(Where, a != 0 ? b : c)                                            \
  X(MaskedFill, b != 0 ? c : a)                                       \
  X(Equal, a == b)                                                    \
  X(NotEqual, !(a == b))                                              \
  X(Less, a < b)                                                      \
  X(LessEqual, a <= b)                                                \
  X(Greater, a > b)                                                   \
  X(GreaterEqual, a >= b)                                             \
  X(Not, a == 0)                                                      \
  X(And, !(a == 0) && !(b == 0))                                      \
  X(Or, !(a == 0) || !(b == 0))                                       \
  X(IsNan, isNan(a))                                                  \
  X(Position, index)                                                  \
  X(Bernoulli, keeps(index))

#define FLASH_FLOATING_OPERATORS(X)                                   \
  X(Div, divide(a, b))                                                \
  X(AddQuotient, a + divide(d * b, c))                                \
  X(Lerp, c < 0.5 ? a + c * (b - a) : b - (b - a) * (1 - c))          \
  X(Reciprocal, divide(1, a))                                         \
  X(Sqrt, sqrt(a))                                                    \
  X(Rsqrt, divide(1, sqrt(a)))                                        \
  X(Exp, exponential(a))                                              \
  X(Log, logarithm(a))                                                \
  X(Pow, power(a == -INFINITY && b != floor(b) ? -a : a, b))          \
  X(Tanh, a == 0 ? a : hyperbolicTangent(a))                          \
  X(TanhBackward, a * (1 - b * b))                                    \
  X(Sigmoid, sigmoid(a))                                              \
  X(SigmoidBackward, a * b * (1 - b))                                 \
  X(Silu, a * sigmoid(a))                                             \
  X(SiluBackward, a * sigmoid(b) * (1 + b * sigmoid(-b)))             \
  X(Gelu, gelu(a))                                                    \
  X(GeluBackward, a * geluSlope(b))                                   \
  X(TanhGelu, tanhGelu(a))                                            \
  X(TanhGeluBackward, a * tanhGeluSlope(b))                           \
  X(SquaredDifference, (a - b) * (a - b))                             \
  X(NegativeOneHot, b == d && c != 0 ? -a : real(0))                  \
  X(ScaledDifference, a * (b - c) * d)
// clang-format on

#ifdef __cplusplus
namespace flash::vulkan::gpu {
#endif

#define FLASH_OPERATOR_NAME(name, expression) name,
enum class Operator {
  FLASH_ANY_TYPE_OPERATORS(FLASH_OPERATOR_NAME) FLASH_FLOATING_OPERATORS(FLASH_OPERATOR_NAME)
};

#ifdef __cplusplus
}  // namespace flash::vulkan::gpu
#endif
