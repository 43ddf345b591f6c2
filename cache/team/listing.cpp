#include "cache/team/listing.hpp"

#include "cache/team/remote.hpp"

namespace opkiln::cache {
namespace {

// The text of each element of that name.
Words xml_texts(std::string_view page, const std::string& name) {
  const std::string tag = "<" + name + ">";
  Words texts;
  for (std::size_t start = 0; (start = page.find(tag, start)) != std::string::npos;) {
    start += tag.size();
    std::string& text =
        texts.emplace_back(trimmed(page.substr(start, page.find('<', start) - start), " \r\n\t"));
    for (const auto& [entity, letter] : {std::pair("&lt;", "<"),
                                         {"&gt;", ">"},
                                         {"&quot;", "\""},
                                         {"&apos;", "'"},
                                         {"&amp;", "&"}}) {
      replace_all(text, entity, letter);
    }
  }
  return texts;
}

[[noreturn]] void refuse_listing() {
  fail<RemoteFault>(
      "it answered a request for a listing with some other page (is the URL right, or does a login "
      "page come first?)");
}

}  // namespace

// A page may be truncated though it has no keys, so only its token says where to go on.
ListingPage parse_s3_listing(std::string_view page) {
  const Words truncated = xml_texts(page, "IsTruncated");
  if (truncated.empty() || !contains(page, "</ListBucket")) {
    refuse_listing();
  }
  ListingPage parsed;
  std::ranges::transform(xml_texts(page, "Key"), std::back_inserter(parsed.names), name_of);
  if (truncated[0] != "false") {
    parsed.next = join(xml_texts(page, "NextContinuationToken"), "");
    if (parsed.next.empty()) {
      fail<RemoteFault>(
          "it cut a listing short, and gave no token for the rest (it must support ListObjectsV2)");
    }
  }
  return parsed;
}

Words parse_folder_index(std::string_view page) {
  Words names = split(page, "<>\"'/ \r\n");
  std::erase_if(names, [](const std::string& word) {
    return !contains(word, ".") || !Digest::from_hex(word.substr(0, word.find('.')));
  });
  // Those of nginx in its three styles, of Apache and of Python.
  const bool is_empty_index = contains(page, "<title>Index of /") ||
                              contains(page, "<title>Directory listing for /") ||
                              contains(page, "<list>") || join(split(page, " \r\n"), "") == "[]";
  if (names.empty() && !is_empty_index) {
    refuse_listing();
  }
  return names;
}

}  // namespace opkiln::cache
