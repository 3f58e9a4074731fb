// A linear layer's epilogue without its product.
#include "lib/epilogue.slang"

[vk::constant_id(0)] const int TYPE = kFloat32;

ConstantBuffer<EpilogueArgs> args;

[shader("compute")] [numthreads(kThreads, 1, 1)]
void main(uint3 id : SV_GroupID, uint thread : SV_GroupIndex) {
  PRESERVE_SPECIAL_VALUES;
  const uint64_t quad = uint64_t(dispatch.first_group + id.x) * kThreads + thread;
  const uint across = ceilDiv(args.cols, 4);
  if (quad / across >= args.rows) return;
  const int row = int(quad / across), col = int(quad % across) * 4;
  const real4 values = matrixOf(args.input, 0, args.rows, args.cols, TYPE).quad(row, col);
  finishQuad(args, dropoutBits(args.dropout, 0), 0, TYPE, row, col, values);
}
