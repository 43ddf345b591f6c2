// A C++ source with torch's headers, which the embedded Clang compiles several times faster than
// the build's g++. Where its object may not do what g++'s would, or on any error, g++ decides.
//
// Both kinds of object have the same key, and a fingerprint each.
#pragma once

#include "daemon/compile/precompiled.hpp"

namespace opkiln::daemon {

// Whether the caller leaves the choice of compiler open, and has met no fault that may be Clang's.
bool allows_embedded_clang(const Session& session);

// That of a build in which the embedded Clang took the place of this compiler.
cache::Digest fingerprint_with_clang(const cache::Digest& fingerprint);

// These three are the parts of a BuildRequest. The unit must outlast it.
class BindingsCompile {
 public:
  BindingsCompile(Builder& builder, const CompileUnit& unit, bool is_allowed)
      : m_builder(builder), m_unit(unit), m_is_allowed(is_allowed) {}

  Verdict judge_record(const Session& session, const cache::Record& record) const;

  // Gets the precompiled header, if the source looks as if it could use it.
  void prepare(const Session& session);

  // As run_unit. `unit` is the constructor's, but for flags that map its folders.
  Built run(const Session& session, const CompileUnit& unit, const ScratchDir& scratch) const;

 private:
  ToolResult run_clang(const ToolRun& run) const;

  Builder& m_builder;
  const CompileUnit& m_unit;
  bool m_is_allowed;
  Words m_flags;  // For Clang.
  Words m_gcc_macros;
  std::optional<CompileUnit> m_header_unit;
  cache::Entry m_header;
};

}  // namespace opkiln::daemon
