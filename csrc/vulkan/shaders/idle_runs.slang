// Says of each run of kRunRows rows whether a linear layer's backward can leave it out: its
// gradient is exactly zero, and all that this would multiply is finite.
#include "tiled_interface.h"

ConstantBuffer<IdleArgs> args;

#include "lib/matrix.slang"

[vk::constant_id(0)] const int TYPE = kFloat32;

groupshared uint isBusy;

// Whether this thread meets an element that is not zero, or in a factor one that is not finite.
bool findsWork(int view, int row, uint lane) {
  const int cols = args.cols[view];
  const Matrix from = matrixOf(view, 0, args.rows, cols, TYPE);
  for (int col = lane; row < args.rows && col < cols; col += kThreads / kRunRows) {
    const real value = from.get(row, col);
    if (view == 0 ? value != 0 : !(abs(value) < INFINITY)) return true;
  }
  return false;
}

[shader("compute")] [numthreads(kThreads, 1, 1)]
void main(uint3 id : SV_GroupID, uint thread : SV_GroupIndex) {
  PRESERVE_SPECIAL_VALUES;
  const uint run = dispatch.first_group + id.x, lanes = kThreads / kRunRows;
  const int row = run * kRunRows + thread / lanes;
  if (thread == 0) isBusy = 0;
  for (int view = 0; view < 3; ++view) {
    sync();
    const bool isSettled = isBusy != 0;
    sync();
    if (!isSettled && findsWork(view, row, thread % lanes)) isBusy = 1;
  }
  sync();
  if (thread == 0) ((int*)args.idle)[run] = isBusy == 0 ? 1 : 0;
}
