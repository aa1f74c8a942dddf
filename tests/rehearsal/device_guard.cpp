// Autograd asks a device's guard for its streams, and a CPU build of torch has no guard for CUDA.
// This gives it one that does nothing, so that fake CUDA tensors can be differentiated.
#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/impl/FakeGuardImpl.h>

namespace at {

using IdleGuard = c10::impl::FakeGuardImpl<c10::DeviceType::CUDA>;
C10_REGISTER_GUARD_IMPL(CUDA, IdleGuard);

// Torch looks the hooks up by this very name.
struct CUDAHooks : CUDAHooksInterface {
  explicit CUDAHooks(CUDAHooksArgs) {}
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(DeviceIndex) const override { return true; }
  DeviceIndex getCurrentDevice() const override { return 0; }
  void init() const override {}
};
REGISTER_CUDA_HOOKS(CUDAHooks)

}  // namespace at
