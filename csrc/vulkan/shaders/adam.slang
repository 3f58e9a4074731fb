// A whole step of Adam or AdamW, on many tensors.
#include "lib/functions.slang"

[vk::constant_id(0)] const int TYPE = kFloat32;
// Which single numbers are given. Lavapipe would load from an absent one even behind a test.
[vk::constant_id(1)] const int HAS_RATE = 0;
[vk::constant_id(2)] const int HAS_SCALE = 0;
[vk::constant_id(3)] const int HAS_FOUND_INF = 0;

ConstantBuffer<AdamArgs> args;

real single(uint64_t tensor) { return load(tensor, 0, kFloat32); }

// 1 - beta^steps, without the cancellation.
real correction(int moment, real steps) {
  return -exponentialLessOne(steps * number(args.log_beta[moment]));
}

[shader("compute")] [numthreads(kThreads, 1, 1)]
void main(uint3 id : SV_GroupID, uint thread : SV_GroupIndex) {
  PRESERVE_SPECIAL_VALUES;
  if (HAS_FOUND_INF != 0 && single(args.found_inf) == 1) return;
  const uint group = dispatch.first_group + id.x;
  FIND_SEGMENT(found, group)
  const AdamSegment segment = args.segments[found];
  const real steps = single(segment.operand[kStepCount]), decay = number(args.decay);
  const real rate = HAS_RATE != 0 ? single(args.rate_tensor) : number(args.rate);
  const real stepSize = divide(rate, correction(0, steps)), spread = sqrt(correction(1, steps));

  for (int k = 0; k < kPerThread; ++k) {
    const uint i = ((group - segment.first_group) * kPerThread + k) * kThreads + thread;
    if (i >= segment.count) break;
    real parameter = load(segment.operand[kParameter], i, TYPE);
    real grad = load(segment.operand[kGradient], i, TYPE);
    if (HAS_SCALE != 0) {
      grad = divide(grad, single(args.grad_scale));
      store(segment.operand[kGradient], i, TYPE, grad);
    }
    if (args.maximizes != 0) grad = -grad;
    if (decay != 0 && args.is_decoupled != 0) parameter -= rate * decay * parameter;
    else if (decay != 0) grad += decay * parameter;

    const real average = number(args.beta[0]) * load(segment.operand[kAverage], i, TYPE) +
                         number(args.one_less_beta[0]) * grad;
    real squares = number(args.beta[1]) * load(segment.operand[kSquares], i, TYPE) +
                   number(args.one_less_beta[1]) * grad * grad;
    store(segment.operand[kAverage], i, TYPE, average);
    store(segment.operand[kSquares], i, TYPE, squares);
    if (segment.operand[kMostSquares] != 0) {
      squares = larger(squares, load(segment.operand[kMostSquares], i, TYPE));
      store(segment.operand[kMostSquares], i, TYPE, squares);
    }
    parameter -= stepSize * average / (sqrt(squares) / spread + number(args.epsilon));
    store(segment.operand[kParameter], i, TYPE, parameter);
  }
}
