// One instruction set's build of every kernel. FASTCL_KERNEL_SET names the only symbol that it
// exports: the headers below keep to an unnamed namespace and use no standard templates, so no
// code built with wide instructions can be linked in place of a narrower copy.
#include "cpu/kernels.h"

#include "cpu/columns.h"
#include "cpu/contest.h"
#include "cpu/convolution.h"
#include "cpu/kaf.h"
#include "cpu/lmn.h"
#include "cpu/lstm.h"
#include "cpu/projection.h"
#include "cpu/pull.h"
#include "cpu/scoring.h"
#include "cpu/squared_products.h"
#include "cpu/weight_gradients.h"

namespace fastcl::cpu {
namespace {

template <class T>
constexpr Kernels<T> kKernels{lmn_forward<T>,   lmn_backward<T>,         lstm_forward<T>,
                              lstm_backward<T>, weight_gradients<T>,     pool_convolutions<T>,
                              pool_contests<T>, sequence_columns<T>,     kaf<T>,
                              pull<T>,          add_squared_products<T>, score<T>,
                              project<T>};

}  // namespace

const KernelSet FASTCL_KERNEL_SET{kKernels<float>, kKernels<double>};

}  // namespace fastcl::cpu
