#include "tests/simulator/core/program.hpp"

namespace simulator {

std::string Program::describe(u32 index) const {
  const Origin& origin = origins[index];
  const auto place = [&](ptx::SourceLine source) {
    const auto file = module->files.find(source.file);
    const std::string_view path = file == module->files.end() ? "?" : file->second;
    return fmt::format("{}:{}", path.substr(path.rfind('/') + 1), source.line);
  };
  if (origin.source.line == 0) {
    return fmt::format("{} in line {} of the PTX", origin.opcode, origin.line);
  }
  return fmt::format("{} at {}{}", origin.opcode, place(origin.source),
                     origin.inlined_at.line == 0 ? "" : ", inlined at " + place(origin.inlined_at));
}

std::vector<Range> lay_out_parameters(const ptx::Function& kernel) {
  std::vector<Range> places;
  for (const ptx::Variable& parameter : kernel.parameters) {
    const u64 begin = round_up(places.empty() ? 0 : places.back().end, parameter.alignment);
    places.push_back({begin, begin + parameter.size});
  }
  return places;
}

}  // namespace simulator
