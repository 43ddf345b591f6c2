#pragma once

#include <cstdlib>

#include "tests/simulator/api/entry.hpp"

// Begins a function that dlsym finds only in a driver of at least that version.
#define SINCE(version, name, ...)                                                     \
  static CUresult name##_body(__VA_ARGS__);                                           \
  extern "C" decltype(&name) name##_resolve() {                                       \
    const char* chosen = std::getenv("SIMULATOR_DRIVER_VERSION");                     \
    return chosen != nullptr && std::atoi(chosen) < version ? nullptr : &name##_body; \
  }                                                                                   \
  EXPORT __attribute__((ifunc(#name "_resolve"))) decltype(name##_body) name;         \
  static CUresult name##_body(__VA_ARGS__)
