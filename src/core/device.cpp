#include "switchglu/device.h"

#include "core/parse.h"
#include "core/refuse.h"

namespace switchglu {

Device Device::parse(std::string_view text) {
  constexpr std::string_view kIndexed = "cuda:";
  if (text == "cpu" || text == "cpu:0") return cpu();
  if (text == "cuda") return cuda();
  if (text.starts_with(kIndexed)) {
    const auto index = parse_number<int>(text.substr(kIndexed.size()));
    if (index && *index >= 0) return cuda(*index);
  }
  refuse("unknown device '{}': expected cpu, cuda or cuda:N", text);
}

std::string to_string(Device device) {
  return device.kind == Device::Kind::kCpu ? "cpu" : fmt::format("cuda:{}", device.index);
}

}  // namespace switchglu
