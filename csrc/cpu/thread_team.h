// One parallel region that serves a sequence of problems, so that its threads are woken only once.
#pragma once

#include <functional>

#include "cpu/threads.h"

namespace qlx::cpu {

// Calls `body` on the calling thread, with Threads whose tasks run on the region's other threads.
void run_in_thread_team(const Threads& threads, const std::function<void(const Threads&)>& body);

}  // namespace qlx::cpu
