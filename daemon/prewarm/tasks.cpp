#include "daemon/prewarm/tasks.hpp"

#include <algorithm>
#include <set>

#include "base/error.hpp"
#include "cache/details.hpp"
#include "client/protocol/arch.hpp"
#include "daemon/build/miss.hpp"
#include "daemon/recipes/extension/extension.hpp"
#include "daemon/recipes/op/kernel_list.hpp"
#include "daemon/recipes/op/kernels.hpp"
#include "daemon/recipes/op/library.hpp"
#include "daemon/recipes/op/variants.hpp"

namespace opkiln::daemon {
namespace {

// Ordered so that the oldest driver comes first, since its cubin serves the later ones too.
using KernelsByGpu = std::map<std::pair<Arch, int>, std::set<std::string>>;

// All that the entries want of one op, as loaded with one set of options.
struct WantedOp {
  std::shared_ptr<const OpDescription> op;
  std::uint64_t shard_key = 0;  // Of its device sources, which another op may have too.
  Words variants;               // Those of op.toml, expanded.
  std::map<std::string, CpuTarget> cpus;
  KernelsByGpu kernels;
};

std::uint64_t shard_key_of(const std::string& text) {
  const cache::Digest digest = cache::Digest::of(text);
  return digest.bytes[0] << 16 | digest.bytes[1] << 8 | digest.bytes[2];
}

std::string gpu_name(const GpuRequest& gpu) {
  return target_name(gpu.arch) +
         (gpu.driver == 0 ? "" : " on CUDA " + cuda_version_name(gpu.driver));
}

// A compiler that does not know a GPU builds for an older one, which may be in the matrix too.
std::string target_built_for(const Session& session, const DeviceSources& sources,
                             const GpuRequest& gpu) try {
  const auto required = sources.needs_nvcc ? std::optional(CudaCompiler::nvcc) : std::nullopt;
  return choose_cuda(session.caller, session.settings, gpu, required, sources.flags).target;
} catch (const Error&) {
  return target_name(gpu.arch);
}

std::vector<Words> images_for(const DeviceSources& sources, const std::set<std::string>& kernels) {
  std::vector<Words> images;
  for (const std::string& kernel : kernels) {
    (sources.needs_one_image && !images.empty() ? images.back() : images.emplace_back())
        .push_back(kernel);
  }
  return images;
}

std::vector<Batch> kernel_batches(Builder& builder, const Session& session, const WantedOp& wanted,
                                  const cache::Entry& scan) {
  const auto sources = std::make_shared<DeviceSources>(device_sources(*wanted.op, *scan.record));
  const bool has_plain_image =
      sources->has_variables ||
      std::ranges::count(cache::details_of<client::Functions>(*scan.record),
                         client::FunctionKind::kernel, &client::Function::kind) > 0;
  std::map<std::pair<std::string, std::string>, Batch> batches;
  for (auto [machine, kernels] : wanted.kernels) {
    const GpuRequest gpu{machine.first, machine.second};
    const std::string target = target_built_for(session, *sources, gpu);
    if (has_plain_image) {
      kernels.emplace();
    }
    std::uint64_t shard_key = wanted.shard_key + shard_key_of(target_name(gpu.arch));
    for (const Words& image : images_for(*sources, kernels)) {
      const std::string& kernel = image.front();
      Batch& batch = batches.try_emplace({target, kernel}, Batch{shard_key++}).first->second;
      batch.tasks.push_back({fmt::format("{} {} for {}", sources->name,
                                         kernel.empty() ? "kernels" : kernel, gpu_name(gpu)),
                             [&builder, sources, image, gpu](const Session& asking) {
                               return obtain_kernels(builder, asking, *sources, image, gpu);
                             }});
    }
  }
  return transformed(batches, [](auto& entry) { return std::move(entry.second); });
}

// torch has turned the job's architectures into flags, in ways that vary and are part of the key.
void require_targets(const client::ExtensionSpec& spec, const std::vector<Arch>& wanted) {
  const bool has_device_code = std::ranges::any_of(
      spec.sources, [](auto& path) { return path.ends_with(".cu") || path.ends_with(".cuh"); });
  std::vector<Arch> built;
  Words names;
  for (const Flag& flag : parse_flags(spec.cuda_cflags, Dialect::nvcc)) {
    const std::string value = flag.effect == Effect::target ? flag.value.value_or("") : "";
    const size_t code = contains(value, "code=") ? value.find("code=") : 0;
    for (const std::string& word : split(value.substr(code), "=,[]\"")) {
      if (const auto arch = parse_target(word)) {
        append(built, {*arch, {arch->capability, arch->suffix, arch->ptx || flag.name == "-arch"}});
        names.push_back(word);
      }
    }
  }
  for (const Arch& gpu : has_device_code ? wanted : std::vector<Arch>()) {
    if (std::ranges::none_of(built, [&](const Arch& arch) { return target_serves(arch, gpu); })) {
      fail(
          "it was recorded with flags for {}, and --arch cannot change those to {}. Record it "
          "again with TORCH_CUDA_ARCH_LIST set as the job will have it.",
          names.empty() ? "no named GPU" : join(names, ", "), target_name(gpu));
    }
  }
}

Obtained fetch_record(cache::Cache& cache, const Session& session, const ListedJitRecord& listed) {
  const auto is_it = [&](const cache::Record& record) {
    return record.id().hex() == listed.id ? std::optional(0) : std::nullopt;
  };
  if (auto entry =
          cache.find(session.access, cache::Digest::from_hex(listed.key).value_or(cache::Digest{}),
                     is_it, cache::Lookup::insistent, {cache::Form::none})) {
    return {std::move(*entry)};
  }
  const std::string failure = cache.team_failure(session.access);
  const std::string why =
      failure.empty() ? "only the job can build it, on a machine that publishes" : failure;
  throw Miss(fmt::format("{} is not in the cache: {}.", listed.name, why), why);
}

class Planner {
 public:
  Planner(Builder& builder, const Session& session) : m_builder(builder), m_session(session) {}

  void add(const ListedOp& listed, const Targets& targets) try {
    WantedOp& wanted = wanted_op(listed);
    const bool has_gpu_code = !wanted.op->device.sources.empty();
    if (!listed.kernels.empty() && (!has_gpu_code || targets.archs.empty())) {
      fail("the kernel {} is asked for, but {}.", listed.kernels.front(),
           has_gpu_code ? "no GPU to build it for. Add --arch" : "it has no .cu file");
    }
    for (const CpuTarget& cpu : targets.cpus) {
      const bool is_native = asks_for_native(wanted.op->host.options);
      wanted.cpus.emplace(is_native ? cpu_spelling(cpu) : cpu.name, cpu);
    }
    // A built-in op's variants are complete, and a list may hold another release's names for them.
    const Words kernels = names_built_in(listed.spec) ? Words() : expand_variants(listed.kernels);
    for (const GpuRequest& gpu : targets.gpus()) {
      const auto [names, is_new] = wanted.kernels.try_emplace({gpu.arch, gpu.driver});
      const Words more = is_new ? kernels + wanted.variants : kernels;
      names->second.insert(more.begin(), more.end());
    }
  } catch (const std::exception&) {
    if (m_seen.insert(format_entry({ListedOp{listed.spec, listed.directory}})).second) {
      const auto rethrow = [error = std::current_exception()](const Session&) -> Obtained {
        std::rethrow_exception(error);
      };
      m_batches.push_back({.tasks = {{listed.spec.op, rethrow}}});
    }
  }

  // Only -march=native tells the CPUs apart, so one build usually serves all.
  void add(const client::ExtensionSpec& spec, const Targets& targets) {
    const std::uint64_t shard_key =
        m_extensions.emplace(spec.name, m_extensions.size()).first->second;
    Batch batch{shard_key};
    for (const CpuTarget& cpu : targets.cpus) {
      if (m_seen.insert(format_entry({spec, {.archs = targets.archs, .cpus = {cpu}}})).second) {
        batch.tasks.push_back(
            {spec.name + " for " + cpu.name,
             [&builder = m_builder, spec, cpu, archs = targets.archs](const Session& asking) {
               require_targets(spec, archs);
               return obtain_extension(builder, asking, spec, cpu);
             }});
      }
    }
    if (!batch.tasks.empty()) {
      m_batches.push_back(std::move(batch));
    }
  }

  // Its files stay with the package, and are no work for the shards of a cache.
  void add(const ListedPackage&, const Targets&) {}

  void add(const ListedJitRecord& listed, const Targets&) {
    const auto fetch = [&builder = m_builder, listed](const Session& asking) {
      return fetch_record(builder.cache(), asking, listed);
    };
    if (m_seen.insert(listed.id).second) {
      m_batches.push_back({.tasks = {{listed.name, fetch}}, .is_for_every_shard = true});
    }
  }

  std::vector<Batch> finish() {
    for (const WantedOp& wanted : m_ops) {
      add_batches(wanted);
    }
    std::ranges::move(m_batches, std::back_inserter(m_lists));
    return std::move(m_lists);
  }

 private:
  // A recorded list has an entry for each kernel, so an op is read only for the first.
  WantedOp& wanted_op(const ListedOp& listed) {
    const std::string listing = pack(listed.spec) + listed.directory;
    if (const auto known = m_numbers_by_listing.find(listing);
        known != m_numbers_by_listing.end()) {
      return m_ops[known->second];
    }
    client::Caller caller = m_session.caller;
    caller.directory = listed.directory;
    const auto op = std::make_shared<const OpDescription>(describe_op(listed.spec, caller));
    const std::string keys = op->host.key("host").text() + op->device.key("scan").text();
    const std::string identity =
        op->name + op->compiler + keys + op->host.folders() + op->device.folders();
    if (!m_op_numbers.contains(identity)) {
      m_ops.push_back(
          {op, shard_key_of(op->device.key("scan").text()), expand_variants(op->variants)});
      m_op_numbers[identity] = m_ops.size() - 1;
    }
    m_numbers_by_listing[listing] = m_op_numbers[identity];
    return m_ops[m_op_numbers[identity]];
  }

  void add_batches(const WantedOp& wanted) {
    Builder& builder = m_builder;
    const std::shared_ptr<const OpDescription>& op = wanted.op;
    if (!op->host.sources.empty()) {
      for (const auto& [spelling, cpu] : wanted.cpus) {
        const auto obtain = [&builder, op, target = cpu](const Session& asking) {
          return obtain_op_library(builder, asking, *op, target);
        };
        m_batches.push_back({shard_key_of(op->host.key("host").text() + spelling),
                             {{op->name + " for " + cpu.name, obtain}}});
      }
    }
    if (!op->device.sources.empty()) {
      const auto obtain = [&builder, op](const Session& asking) {
        return obtain_kernel_list(builder, asking, *op);
      };
      const auto follow_ups = [&builder, &session = m_session, wanted](const Obtained& scan) {
        return kernel_batches(builder, session, wanted, scan.entry);
      };
      m_lists.push_back({wanted.shard_key, {{op->name + " kernel list", obtain}}, follow_ups});
    }
  }

  Builder& m_builder;
  const Session& m_session;
  std::vector<WantedOp> m_ops;
  std::map<std::string, size_t> m_op_numbers;
  std::map<std::string, size_t> m_numbers_by_listing;
  std::map<std::string, size_t> m_extensions;
  std::set<std::string> m_seen;
  std::vector<Batch> m_lists;
  std::vector<Batch> m_batches;
};

}  // namespace

std::vector<Batch> plan_batches(Builder& builder, const Session& session,
                                const std::vector<ListEntry>& entries) {
  Planner planner(builder, session);
  for (const ListEntry& entry : entries) {
    std::visit([&](const auto& what) { planner.add(what, entry.targets); }, entry.what);
  }
  return planner.finish();
}

}  // namespace opkiln::daemon
