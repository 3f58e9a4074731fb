// The elementwise operators, as expressions of up to four operands. One that is left out is 1.
// The rare ones have a shader of their own, which keeps the others quick to compile.
#pragma once

// clang-format off
#define FLASH_ANY_TYPE_OPERATORS(X)                                   \
  X(Copy, a)                                                          \
  X(Move, a /* but every bit is kept */)                              \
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
  X(Xor, (a == 0) != (b == 0))                                        \
  X(SignBit, isNegative(a))                                           \
  X(Threshold, a <= b ? c : a)                                        \
  X(ScaledProduct, a * b * c)                                         \
  X(Pow, raised(a, b))                                                \
  X(Floor, roundDown(a))                                              \
  X(Ceil, -roundDown(-a))                                             \
  X(Trunc, roundToZero(a))                                            \
  X(Round, roundToEven(a))                                            \
  X(Fmod, truncatedRemainder(a, b))                                   \
  X(Remainder, flooredRemainder(a, b))                                \
  X(TruncDiv, truncatedQuotient(a, b))                                \
  X(FloorDiv, flooredQuotient(a, b))                                  \
  X(IsNan, isNan(a))                                                  \
  X(Range, a + b * index)                                             \
  X(Bernoulli, keeps(index))

// The last three look up the index b, after earlier ones have led to the offset c. Their own a, or
// Scatter's result, is the tensor that they index, with a stride of 0 along the indexed dimensions.
#define FLASH_INTEGER_OPERATORS(X)                                    \
  X(BitAnd, a & b)                                                    \
  X(BitOr, a | b)                                                     \
  X(BitXor, a ^ b)                                                    \
  X(BitNot, ~a)                                                       \
  X(ShiftLeft, b < 0 || b > 63 ? real(0) : a << b)                    \
  X(ShiftRight, a >> (b < 0 || b > 63 ? real(63) : b))                \
  X(Assert, asserted(a != 0, b))                                      \
  X(Locate, located(offsets[1], b, c))                                \
  X(Gather, gathered(located(offsets[1], b, c)))                      \
  X(Scatter, a)

#define FLASH_FLOATING_OPERATORS(X)                                   \
  X(Div, divide(a, b))                                                \
  X(AddQuotient, a + divide(d * b, c))                                \
  X(Lerp, c < 0.5 ? a + c * (b - a) : b - (b - a) * (1 - c))          \
  X(Reciprocal, divide(1, a))                                         \
  X(Sqrt, sqrt(a))                                                    \
  X(Rsqrt, divide(1, sqrt(a)))                                        \
  X(Exp, exponential(a))                                              \
  X(Log, logarithm(a))                                                \
  X(Sin, sine(a, 0))                                                  \
  X(Cos, sine(a, 1))                                                  \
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

#define FLASH_RARE_OPERATORS(X)                                       \
  X(Tan, divide(sine(a, 0), sine(a, 1)))                              \
  X(Asin, angleOf(a, otherLeg(a)))                                    \
  X(Acos, angleOf(otherLeg(a), a))                                    \
  X(Atan2, angleOf(a, b))                                             \
  X(Sinh, hyperbolicSine(a))                                          \
  X(Cosh, hyperbolicCosine(a))                                        \
  X(Asinh, areaSine(a))                                               \
  X(Acosh, areaCosine(a))                                             \
  X(Atanh, areaTangent(a))                                            \
  X(Exp2, twoToThe(a)  )                                              \
  X(Expm1, exponentialLessOne(a))                                     \
  X(Log2, binaryLogarithm(a))                                         \
  X(Log10, divide(logarithm(a), logarithm(10)))                       \
  X(Log1p, logarithmOfOnePlus(a))                                     \
  X(Erf, errorFunction(a, false))                                     \
  X(Erfc, errorFunction(a, true))                                     \
  X(Erfinv, inverseErrorFunction(a))                                  \
  X(Hypot, hypotenuse(a, b))                                          \
  X(CopySign, withSignOf(a, b))
// clang-format on

#ifdef __cplusplus
namespace flash::vulkan::gpu {
#endif

#define FLASH_OPERATOR_NAME(name, expression) name,
enum class Operator {
  // clang-format off
  FLASH_ANY_TYPE_OPERATORS(FLASH_OPERATOR_NAME)
  FLASH_INTEGER_OPERATORS(FLASH_OPERATOR_NAME)
  FLASH_FLOATING_OPERATORS(FLASH_OPERATOR_NAME)
  FLASH_RARE_OPERATORS(FLASH_OPERATOR_NAME)
  // clang-format on
};

#ifdef __cplusplus
inline bool takes_floats(Operator op) { return op < Operator::BitAnd || op > Operator::Scatter; }
inline bool takes_integers(Operator op) { return op <= Operator::Scatter; }
inline bool is_rare(Operator op) { return op >= Operator::Tan; }
}  // namespace flash::vulkan::gpu
#endif
