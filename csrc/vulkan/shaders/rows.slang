// Softmax, and layer and RMS normalisation, of dense rows, forward and backward.
#include "lib/lanes.slang"
#include "lib/math.slang"

[vk::constant_id(0)] const int OPERATION = kSoftmax;
[vk::constant_id(1)] const int TYPE = kFloat32;
[vk::constant_id(2)] const int PARAMETER_TYPE = kFloat32;

ConstantBuffer<RowsArgs> args;

static uint thread, row, end;

#define EACH_COLUMN for (uint j = thread % args.lanes; j < end; j += args.lanes)

real read(uint64_t matrix, uint col) { return load(matrix, int64_t(row) * args.cols + col, TYPE); }
void write(uint col, real value) {
  store(args.output, int64_t(row) * args.cols + col, TYPE, value);
}
real parameter(uint64_t vector, uint col, real absent) {
  return vector == 0 ? absent : load(vector, col, PARAMETER_TYPE);
}
real total(real value) { return combineLanes(kSum, value, thread, args.lanes, 1); }
real average(real value) { return divide(total(value), real(args.cols)); }

void softmax() {
  real maximum = -INFINITY, sum = 0;
  EACH_COLUMN maximum = larger(maximum, read(args.input, j));
  maximum = combineLanes(kMax, maximum, thread, args.lanes, 1);
  EACH_COLUMN sum += exponential(read(args.input, j) - maximum);
  sum = total(sum) + strictDifference(maximum, maximum);  // NaN unless the maximum is finite
  const real logSum = logarithm(sum);
  EACH_COLUMN {
    const real shifted = read(args.input, j) - maximum;
    write(j, OPERATION == kSoftmax ? divide(exponential(shifted), sum) : shifted - logSum);
  }
}

void softmaxBackward() {
  const bool logarithmic = OPERATION == kLogSoftmaxBackward;
  real sum = 0;
  EACH_COLUMN sum += read(args.grad, j) * (logarithmic ? real(1) : read(args.input, j));
  sum = total(sum);
  EACH_COLUMN {
    const real result = read(args.input, j), grad = read(args.grad, j);
    write(j, logarithmic ? grad - exponential(result) * sum : result * (grad - sum));
  }
}

void layerNorm() {
  real mean = 0, variance = 0;
  if (args.mean != 0) {
    EACH_COLUMN mean += read(args.input, j);
    mean = average(mean);
  }
  EACH_COLUMN {
    const real centred = read(args.input, j) - mean;
    variance += centred * centred;
  }
  const real inverse = divide(1, sqrt(average(variance) + number(args.epsilon)));
  EACH_COLUMN write(j, (read(args.input, j) - mean) * inverse * parameter(args.weight, j, 1) +
                           parameter(args.bias, j, 0));
  if (end > 0 && thread % args.lanes == 0) {
    if (args.mean != 0) store(args.mean, row, kReal, mean);
    store(args.inverse_deviation, row, kReal, inverse);
  }
}

void layerNormBackward() {
  const uint at = min(row, args.rows - 1);
  const real mean = args.mean == 0 ? real(0) : load(args.mean, at, kReal);
  const real inverse = load(args.inverse_deviation, at, kReal);
  real meanGrad = 0, alongInput = 0;
  EACH_COLUMN {
    const real grad = read(args.grad, j) * parameter(args.weight, j, 1);
    meanGrad += grad;
    alongInput += grad * (read(args.input, j) - mean) * inverse;
  }
  meanGrad = args.mean == 0 ? real(0) : average(meanGrad);
  alongInput = average(alongInput);
  EACH_COLUMN {
    const real grad = read(args.grad, j) * parameter(args.weight, j, 1);
    write(j, inverse * (grad - meanGrad - (read(args.input, j) - mean) * inverse * alongInput));
  }
}

[shader("compute")] [numthreads(kThreads, 1, 1)]
void main(uint3 id : SV_GroupID, uint index : SV_GroupIndex) {
  PRESERVE_SPECIAL_VALUES;
  thread = index;
  row = (dispatch.first_group + id.x) * (kThreads / args.lanes) + thread / args.lanes;
  end = row < args.rows ? args.cols : 0;
  if (OPERATION == kSoftmax || OPERATION == kLogSoftmax) softmax();
  else if (OPERATION == kLayerNorm) layerNorm();
  else if (OPERATION == kLayerNormBackward) layerNormBackward();
  else softmaxBackward();
}
