#include "cache/team/remote.hpp"

#include "tests/cache/scene.hpp"

namespace opkiln::cache::test {

TEST_CASE("remotes come from the caller's settings, and their names hold no secret") {
  Access access{.remote = "s3://bucket/ops/", .environment = {{"AWS_ACCESS_KEY_ID", "A"}}};
  CHECK(Remote::of(access).root == "https://bucket.s3.us-east-1.amazonaws.com/ops");
  CHECK(Remote::of(access).user == "A");
  access.environment["AWS_REGION"] = "eu-west-1";
  access.remote = "s3://dotted.bucket";
  CHECK(Remote::of(access).root == "https://s3.eu-west-1.amazonaws.com/dotted.bucket");

  access.remote = "https://me:p%40ss@host:8443/ops/";
  CHECK(Remote::of(access).root == "https://host:8443/ops");
  CHECK(Remote::of(access).password == "p@ss");
  CHECK(Remote::of({.remote = "file:///mnt/ops/"}).root == "/mnt/ops");
  for (const char* wrong : {"ftp://me:secret@host", "https://host/?token=secret", "file://secret",
                            "https://me:secret/@host", "s3://key:secret@bucket", "s3://"}) {
    CHECK_THROWS_WITH(Remote::of({.remote = wrong}),
                      mentions("OPKILN_REMOTE") && !mentions("secret"));
  }
}

}  // namespace opkiln::cache::test
