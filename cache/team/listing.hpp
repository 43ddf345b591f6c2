// The pages by which servers list a folder. Parsing throws RemoteFault for any other page, since
// whoever withdraws or deletes relies on having seen everything.
#pragma once

#include "base/text.hpp"

namespace opkiln::cache {

struct ListingPage {
  Words names;       // Without their folder.
  std::string next;  // The token for the next page, if there is one.
};

// An answer to S3's ListObjectsV2.
ListingPage parse_s3_listing(std::string_view page);

// A web server's index of a folder whose names start with a digest and a dot, in any style.
Words parse_folder_index(std::string_view page);

}  // namespace opkiln::cache
