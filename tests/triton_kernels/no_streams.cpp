// Preloaded into one test process. The autograd engine asks an accelerator for its streams, which needs a driver even
// for fake tensors. With these in place of ATen's own, it takes CUDA for a device that has none.
#include <cstdint>
#include <optional>

namespace c10 {
enum class DeviceType : std::int8_t {};
}

namespace at::accelerator {
std::optional<c10::DeviceType> getAccelerator(bool) { return std::nullopt; }
bool isAccelerator(c10::DeviceType) { return false; }
}
