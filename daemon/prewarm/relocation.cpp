#include "daemon/prewarm/relocation.hpp"

#include "base/file.hpp"

namespace opkiln::daemon {
namespace {

// The word is a path, or a flag that ends in one.
void relocate_word(std::string& word, const client::Caller& caller) {
  constexpr std::string_view k_site_ending = "-packages/";
  const size_t start = word.find('/');
  const size_t site_end = word.rfind(k_site_ending);
  if (site_end == std::string::npos || word.starts_with("-D") || is_present(word.substr(start))) {
    return;
  }
  const std::string inside = word.substr(site_end + k_site_ending.size());
  for (const std::string& site : caller.package_dirs) {
    if (is_present(site + "/" + inside)) {
      word.replace(start, std::string::npos, site + "/" + inside);
      return;
    }
  }
}

}  // namespace

void relocate(ListEntry& entry, const client::Caller& caller) {
  const auto relocate_field = [&]<class Field>(const std::string&, Field& field) {
    if constexpr (std::is_same_v<Field, std::string>) {
      relocate_word(field, caller);
    } else if constexpr (std::is_same_v<Field, Words>) {
      std::ranges::for_each(field, [&](std::string& word) { relocate_word(word, caller); });
    }
  };
  if (auto* op = std::get_if<ListedOp>(&entry.what)) {
    for_each_named_field(op->spec, relocate_field);
    relocate_word(op->directory, caller);
    return;
  }
  if (!std::holds_alternative<client::ExtensionSpec>(entry.what)) {
    return;
  }
  auto& extension = std::get<client::ExtensionSpec>(entry.what);
  for_each_named_field(extension, relocate_field);
  // The folder's name holds Python's version.
  const std::string own = variable(caller.environment, "_OPKILN_PYTHON_INCLUDE").value_or("");
  if (!is_present(extension.python_include) && name_of(own) == name_of(extension.python_include)) {
    extension.python_include = own;
  }
}

}  // namespace opkiln::daemon
