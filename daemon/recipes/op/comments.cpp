#include "daemon/recipes/op/comments.hpp"

#include "cache/details.hpp"
#include "client/protocol/limits.hpp"
#include "daemon/compile/comment_place.hpp"

namespace opkiln::daemon {
namespace {

// Without its markers, and indented as against its first line.
std::string comment_text(std::string_view comment) {
  Words lines;
  size_t indentation = std::string::npos;
  for (std::string line : split(comment, "\r\n")) {
    line.erase(line.ends_with("*/") ? line.find_last_not_of('*', line.size() - 2) + 1
                                    : line.size());
    const size_t start = line.find_first_not_of(" \t");
    if (start != std::string::npos && (line[start] == '/' || line[start] == '*')) {
      line.erase(0, line.find_first_not_of("/*!<", start));
    }
    line = trimmed_end(line, " \t");
    indentation = std::min(indentation, line.find_first_not_of(" \t"));
    if (!line.empty() || !lines.empty()) {
      lines.push_back(line.erase(0, indentation));
    }
  }
  return trimmed_end(join(lines, "\n"), "\n");
}

// Returns whether any comment is still to be found.
bool take_comments_from(std::string_view file, client::Functions& functions) {
  bool lacks_any = false;
  for (client::Function& function : functions) {
    if (const auto place = CommentPlace::decoded(function.doc)) {
      std::string_view comment = place->in(file);
      comment = comment.empty() ? place->in(without_byte_order_mark(file)) : comment;
      function.doc = comment.empty() ? function.doc : comment_text(comment);
      lacks_any |= comment.empty();
    }
  }
  return lacks_any;
}

client::Functions without_places(client::Functions functions) {
  for (client::Function& function : functions) {
    function.doc = CommentPlace::decoded(function.doc) ? "" : function.doc;
  }
  return functions;
}

}  // namespace

client::Functions documented_functions(const cache::Record& record, const SourceSet& set) {
  auto functions = cache::details_of<client::Functions>(record);
  bool lacks_any = false;
  for (const Source& source : set.sources) {
    lacks_any = take_comments_from(source.text, functions);
  }
  for (const Input& input : lacks_any ? decode_inputs(record.inputs) : std::vector<Input>()) {
    const bool is_users =
        input.place.root < set.roots.size() || input.place.root == RootedPath::k_absolute;
    if (lacks_any && is_users && input.state == Input::file) {
      lacks_any = take_comments_from(client::read_source(input.place.path(set.roots)), functions);
    }
  }
  return without_places(std::move(functions));
}

client::Functions documented_functions(const cache::Record& record,
                                       const SourceSnapshot& snapshot) {
  auto functions = cache::details_of<client::Functions>(record);
  for (const auto& [name, text] : snapshot.files) {
    take_comments_from(text, functions);
  }
  return without_places(std::move(functions));
}

}  // namespace opkiln::daemon
