#include "cache/team/remote.hpp"

#include "tests/cache/scene.hpp"

namespace opkiln::cache::test {

TEST_CASE("remotes come from the caller's settings, and their names hold no secret") {
  const Folder home;
  fs::create_directory(home / ".aws");
  write_bytes(
      home / ".aws/credentials",
      "[default]\naws_access_key_id = A\naws_secret_access_key = a\n\n"
      "[ci]\r\naws_access_key_id=B\r\naws_secret_access_key=b=\r\naws_session_token = t\r\n");
  write_bytes(home / ".aws/config", "[profile ci]\nregion = eu-west-1\n");
  Access access{.remote = "s3://bucket/ops/", .environment = {{"HOME", home.path}}};
  CHECK(Remote::of(access).root == "https://bucket.s3.us-east-1.amazonaws.com/ops");
  CHECK(Remote::of(access).user == "A");
  access.environment["AWS_PROFILE"] = "ci";
  access.remote = "s3://dotted.bucket";
  CHECK(Remote::of(access).root == "https://s3.eu-west-1.amazonaws.com/dotted.bucket");
  CHECK(Remote::of(access).password + Remote::of(access).token == "b=t");
  access.environment["AWS_ACCESS_KEY_ID"] = "C";
  CHECK(Remote::of(access).token.empty());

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
