// Finds out whether device code could store an address in memory whose type is too narrow for one.
#pragma once

#include <clang/Basic/IdentifierTable.h>
#include <clang/Lex/Token.h>

namespace opkiln::daemon {

// The scan skips function bodies, so this goes by their tokens.
class ReinterpretationFinder {
 public:
  // Takes every token of the user's own files.
  void watch(const clang::Token& token) {
    namespace tok = clang::tok;
    const llvm::StringRef name =
        token.is(tok::identifier) ? token.getIdentifierInfo()->getName() : "";
    const bool is_cast =
        (m_after_wide_parenthesis &&
         token.isOneOf(tok::identifier, tok::l_paren, tok::amp, tok::star, tok::kw_this)) ||
        (m_after_star && token.is(tok::greater)) ||
        (m_after_wide_integer && token.is(tok::l_paren));
    m_has_found |= is_cast || name.ends_with("memcpy") || name.ends_with("bit_cast") ||
                   token.isOneOf(tok::kw_reinterpret_cast, tok::kw_union, tok::kw_asm);
    m_after_wide_parenthesis = (m_after_star || m_after_wide_integer) && token.is(tok::r_paren);
    m_after_star = token.is(tok::star);
    m_after_wide_integer = token.is(tok::kw_long) || name == "size_t" || name == "ptrdiff_t" ||
                           name.ends_with("intptr_t") || name.ends_with("int64_t");
  }

  bool has_found_any() const { return m_has_found; }

 private:
  bool m_after_star = false;
  bool m_after_wide_integer = false;
  bool m_after_wide_parenthesis = false;  // As in "(int*)" or "(size_t)".
  bool m_has_found = false;
};

}  // namespace opkiln::daemon
