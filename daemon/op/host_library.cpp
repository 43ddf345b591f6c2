#include "daemon/op/host_library.hpp"

#include "daemon/build/miss.hpp"
#include "daemon/host/libraries.hpp"
#include "daemon/op/host_compile.hpp"
#include "daemon/op/worker_run.hpp"

namespace opkiln::daemon {
namespace {

Key host_key(const Session& session, const OpDescription& op, const CpuTarget& target) {
  Key key = op.host.key("host");
  key.add("architecture", target.cpu.architecture);
  key.add("compiler", op.compiler == "system" ? op.compiler : "auto");
  if (asks_for_native(op.host.options)) {
    key.add("native features", target.cpu.features);
  }
  add_libraries_to(key, op.host.options, session.caller);
  return key;
}

class HostJudge {
 public:
  HostJudge(const Session& session, const OpDescription& op, const CpuTarget& target)
      : m_session(session), m_op(op), m_target(target) {}

  Verdict operator()(const cache::Record& record) {
    // Prewarm builds for other machines than this one.
    const std::string unmet =
        m_session.wants_exact_target()
            ? ""
            : unmet_requirement(record.requirements, m_session.caller.cpu, m_session.caller.glibc);
    if (!unmet.empty()) {
      return Verdict::other_target(fmt::format("the build for {} {}", record.target, unmet));
    }
    const bool embedded = record.toolchain.starts_with("embedded");
    const bool any_toolchain =
        m_op.built_in || m_session.settings.no_compile || (!embedded && !system_compiler());
    const bool lower_will_do = any_toolchain && !m_session.wants_exact_target() &&
                               (m_session.settings.cpu.empty() || m_session.settings.no_compile);
    // The levels' names sort as the levels do.
    if (lower_will_do ? record.target > m_target.name : record.target != m_target.name) {
      return Verdict::other_target(fmt::format("{}, was {}", m_target.name, record.target));
    }
    Roots roots = m_op.host.roots;
    if (!any_toolchain) {
      if (record.fingerprint !=
          (embedded ? worker_fingerprint() : system_compiler()->fingerprint)) {
        return toolchain_differs(embedded ? k_worker_label : system_compiler()->label, record);
      }
      if (!embedded) {
        roots.insert(roots.end(), system_compiler()->roots.begin(), system_compiler()->roots.end());
      }
    }
    return Verdict::serves_unless(first_change(record.inputs, roots),
                                  static_cast<int>(record.requirements.cpu_features.size()));
  }

 private:
  const SystemCompiler* system_compiler() {
    if (!m_system_compiler) {
      m_system_compiler = system_compiler_for(m_session, m_op, m_target);
    }
    return m_system_compiler->get();
  }

  const Session& m_session;
  const OpDescription& m_op;
  const CpuTarget& m_target;
  std::optional<std::shared_ptr<const SystemCompiler>> m_system_compiler;
};

}  // namespace

void require_runnable(const Session& session, const std::string& name,
                      const cache::Record& record) {
  const std::string unmet =
      unmet_requirement(record.requirements, session.caller.cpu, session.caller.glibc);
  if (session.purpose == Purpose::serve && !unmet.empty()) {
    client::fail(
        "{} was built with flags for another CPU: it {}, and would crash here. Remove its -m "
        "flags.",
        name, unmet);
  }
}

Obtained obtain_host_library(Builder& builder, const Session& session, const OpDescription& op,
                             const CpuTarget& target) {
  const auto make_key = [&] { return host_key(session, op, target); };
  Obtained library =
      builder.obtain(session, {.key = make_key(),
                               .op = op.name,
                               .kind = "host",
                               .target = target.name,
                               .circumstances = op.host.folders(),
                               .judge = HostJudge(session, op, target),
                               .build = [&] { return compile_host(session, op, target); },
                               .remake_key = make_key});
  require_runnable(session, op.name, *library.entry.record);
  return library;
}

}  // namespace opkiln::daemon
