#pragma once

#include "base/descriptor.hpp"

namespace opkiln::daemon {

// Leaves the session, descriptors and folder of the client that started us, so that its pipes can
// end and its locks and mounts are free. The process that it spawned exits once ready() is called,
// or we exit; until then, stderr is still the client's.
class Detachment {
 public:
  Detachment();
  void ready();

 private:
  Descriptor m_holds_parent;
};

}  // namespace opkiln::daemon
