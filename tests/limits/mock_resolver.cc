// For LD_PRELOAD. A host name stands for the numeric address in the file of that name in the folder
// $MOCK_HOSTS, and is unknown without one. While the file says "hang", so does its lookup. Each
// lookup leaves a file NAME.asked. No real resolver is asked.

#include <dlfcn.h>
#include <netdb.h>

#include <chrono>
#include <cstdlib>
#include <fstream>
#include <string>
#include <thread>

// NOLINTNEXTLINE(readability-inconsistent-declaration-parameter-name)
extern "C" int getaddrinfo(const char* host, const char* service, const addrinfo* hints,
                           addrinfo** found) {
  static auto* const real =
      reinterpret_cast<decltype(&getaddrinfo)>(dlsym(RTLD_NEXT, "getaddrinfo"));
  addrinfo numeric = hints != nullptr ? *hints : addrinfo{};
  numeric.ai_flags |= AI_NUMERICHOST;
  if (real(host, service, &numeric, found) == 0) return 0;
  if (host == nullptr || (hints != nullptr && (hints->ai_flags & AI_NUMERICHOST) != 0))
    return EAI_NONAME;

  const std::string path = std::string(std::getenv("MOCK_HOSTS")) + "/" + host;
  std::ofstream(path + ".asked") << '\n';
  std::string answer;
  while (std::ifstream(path) >> answer && answer == "hang")
    std::this_thread::sleep_for(std::chrono::milliseconds(10));
  return real(answer.c_str(), service, &numeric, found);
}
