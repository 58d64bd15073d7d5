// All kernels, compiled once for each instruction set. The build defines ISA as its name.
#include "kernels/attention.h"
#include "kernels/embed.h"
#include "kernels/linear.h"
#include "kernels/rope.h"
#include "kernels/rows.h"
#include "kernels/sample.h"

#define DEFINE_KERNELS_NAMED(isa)               \
  const Kernels kernels_##isa = {               \
      #isa,                                     \
      LANES,                                    \
      {                                         \
          [OP_EMBED] = embed,                   \
          [OP_LINEAR] = linear,                 \
          [OP_HEAD_NORM] = head_norm,           \
          [OP_ANGLES] = angles,                 \
          [OP_ROPE] = rope,                     \
          [OP_ATTENTION] = attention,           \
          [OP_SELECT_OUTPUTS] = select_outputs, \
          [OP_SAMPLE] = sample,                 \
          [OP_LAYER_NORM] = layer_norm,         \
      },                                        \
  }
#define DEFINE_KERNELS(isa) DEFINE_KERNELS_NAMED(isa)

DEFINE_KERNELS(ISA);
