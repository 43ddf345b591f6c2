#include <unistd.h>

#include <climits>
#include <filesystem>
#include <fstream>

#include "base/process_facts.hpp"
#include "tests/support/catch.hpp"

TEST_CASE("the tightest CPU quota counts") {
  using opkiln::cgroup_cores;
  const auto root = std::filesystem::temp_directory_path() / ("cgroup" + std::to_string(getpid()));
  std::filesystem::create_directories(root / "job/step");
  std::filesystem::create_directories(root / "cpu");
  std::ofstream(root / "job/step/cpu.max") << "max 100000\n";
  CHECK(cgroup_cores(root, "0::/job/step\n") == INT_MAX);

  std::ofstream(root / "job/cpu.max") << "250000 100000\n";
  std::ofstream(root / "cpu.max") << "800000 100000\n";
  CHECK(cgroup_cores(root, "1:name=systemd:/\n0::/job/step\n") == 3);
  CHECK(cgroup_cores(root, "0::/\n") == 8);

  std::ofstream(root / "cpu/cpu.cfs_period_us") << "100000\n";
  std::ofstream(root / "cpu/cpu.cfs_quota_us") << "-1\n";
  CHECK(cgroup_cores(root, "4:cpu:/\n") == INT_MAX);
  std::ofstream(root / "cpu/cpu.cfs_quota_us") << "50000\n";
  CHECK(cgroup_cores(root, "4:cpu:/\n") == 1);
  std::filesystem::remove_all(root);
}

TEST_CASE("the tightest memory limit counts, less what is not page cache") {
  using opkiln::cgroup_free_memory;
  const auto root = std::filesystem::temp_directory_path() / ("memory" + std::to_string(getpid()));
  std::filesystem::create_directories(root / "job/step");
  std::filesystem::create_directories(root / "memory/slurm/job");
  std::ofstream(root / "job/step/memory.max") << "max\n";
  CHECK(cgroup_free_memory(root, "0::/job/step\n") == UINT64_MAX);

  std::ofstream(root / "job/memory.max") << "1000\n";
  std::ofstream(root / "job/memory.stat") << "inactive_anon 1\nanon 300\nfile 600\n";
  CHECK(cgroup_free_memory(root, "0::/job/step\n") == 700);

  std::ofstream(root / "memory/slurm/job/memory.limit_in_bytes") << "500\n";
  std::ofstream(root / "memory/slurm/job/memory.stat") << "rss 1\ntotal_rss 100\n";
  CHECK(cgroup_free_memory(root, "5:cpu,cpuacct:/\n4:memory:/slurm/job\n0::/\n") == 400);
  std::filesystem::remove_all(root);
}
