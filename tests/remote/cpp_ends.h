#pragma once

#include <string>

/// "serve" hosts a layer and a function. "call" trains with them. test_cpp.py has both in Python.
void run_remote_end(const std::string& end);
