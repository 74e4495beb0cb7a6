# The extension. pip installs it with the program. Any other build lays the package out in `site`,
# for use with PYTHONPATH, if Python's and DLPack's headers are there.
if(SKBUILD)
  set(need REQUIRED)
  set(level FATAL_ERROR)
else()
  set(need QUIET)
  set(level NOTICE)
endif()
find_package(Python 3.10 ${need} COMPONENTS Interpreter Development.Module)
if(NOT Python_FOUND)
  return()
endif()

execute_process(COMMAND ${Python_EXECUTABLE} -c "from importlib.metadata import distribution
print(distribution('apache-tvm-ffi').locate_file('tvm_ffi/include'), end='')"
                OUTPUT_VARIABLE dlpack ERROR_QUIET)
if(NOT EXISTS "${dlpack}/dlpack/dlpack.h")
  message(${level} "The Python extension is not built, since it needs DLPack's header. To get it:\n"
                   "  ${Python_EXECUTABLE} -m pip install apache-tvm-ffi")
  return()
endif()

weightsync_sources(sources python/extension)
Python_add_library(weightsync_python MODULE ${sources})
target_include_directories(weightsync_python SYSTEM PRIVATE ${dlpack})
target_link_libraries(weightsync_python PRIVATE weightsync_objects)
# Only the entry point is exported, so our CUDA runtime never meets PyTorch's.
set(exports ${CMAKE_CURRENT_SOURCE_DIR}/extension/exports.map)
target_link_options(weightsync_python PRIVATE LINKER:--version-script=${exports})
set_target_properties(weightsync_python PROPERTIES OUTPUT_NAME _native SUFFIX .abi3.so
                      LINK_DEPENDS ${exports} LINKER_LANGUAGE C)

if(SKBUILD)
  add_dependencies(weightsync_python weightsync)
  install(TARGETS weightsync_python DESTINATION weightsync COMPONENT python)
  install(TARGETS weightsync DESTINATION weightsync/bin COMPONENT python)
  return()
endif()

set(package ${PROJECT_BINARY_DIR}/site/weightsync)
set_target_properties(weightsync_python PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${package})
file(MAKE_DIRECTORY ${package}/bin)
file(CREATE_LINK ../../../bin/weightsync ${package}/bin/weightsync SYMBOLIC)
file(GLOB modules CONFIGURE_DEPENDS weightsync/*)
list(FILTER modules EXCLUDE REGEX "/__pycache__$")
foreach(module ${modules})
  get_filename_component(name ${module} NAME)
  file(CREATE_LINK ${module} ${package}/${name} SYMBOLIC)
endforeach()
