// What Clang's types mean to a caller.
#pragma once

#include <clang/AST/ASTContext.h>

#include "client/protocol/signature.hpp"

namespace opkiln::daemon {

class TypeReader {
 public:
  explicit TypeReader(clang::ASTContext& ast);

  const clang::PrintingPolicy& policy() const { return m_policy; }

  // With its namespaces, as it was written.
  std::string full_name(clang::QualType type) const;
  // The same with no alias and no outer const.
  std::string exact_name(clang::QualType type) const;

  // For bool, integers, enums, float and double.
  std::optional<DType> number_dtype(clang::QualType type) const;

  // Leaves the name and the default empty.
  client::Param describe(clang::QualType type) const;

 private:
  // For numbers, and the structs in which libraries keep small floats, vectors and complex numbers.
  std::optional<DType> element_dtype(clang::QualType type) const;
  std::optional<DType> vector_dtype(const clang::RecordDecl& record) const;

  clang::ASTContext& m_ast;
  clang::PrintingPolicy m_policy;
};

// False if an error went into the type. Clang then carries on with int in its place.
bool is_understood(clang::QualType type);

}  // namespace opkiln::daemon
