# One wheel serves every Python from 3.10 on. It keeps to the stable ABI, and leaves the part of
# nanobind that cannot to the package nanobind-backend. Other builds link that part in.
if(SKBUILD)
  set(nanobind_mode BACKEND_MODULE nanobind_backend)
else()
  set(nanobind_mode NB_STATIC)
endif()
nanobind_add_module(_core ${nanobind_mode} NOMINSIZE NB_SUPPRESS_WARNINGS
  bindings/communicator.cc bindings/module.cc bindings/python_model.cc bindings/remote.cc)
target_link_libraries(_core PRIVATE shardstep_core)
target_compile_definitions(_core PRIVATE SHARDSTEP_VERSION="${PROJECT_VERSION}")
# GCC 12 wrongly gives this warning for a std::optional that nanobind passes.
target_compile_options(_core PRIVATE $<$<CXX_COMPILER_ID:GNU>:-Wno-maybe-uninitialized>)

if(NOT SKBUILD)
  # With build/python on its path, Python imports the package, sources and all, from here.
  set(package ${PROJECT_BINARY_DIR}/python/shardstep)
  set_target_properties(_core PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${package})
  set(folder ${CMAKE_CURRENT_SOURCE_DIR}/shardstep)
  file(GLOB_RECURSE sources CONFIGURE_DEPENDS RELATIVE ${folder} shardstep/*.py shardstep/*.pyi shardstep/py.typed)
  foreach(source ${sources})
    cmake_path(GET source PARENT_PATH subpackage)
    file(MAKE_DIRECTORY ${package}/${subpackage})
    file(CREATE_LINK ${folder}/${source} ${package}/${source} SYMBOLIC)
  endforeach()
endif()
