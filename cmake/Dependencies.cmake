find_package(Threads REQUIRED)
find_package(PkgConfig QUIET)

set(modules libzmq yaml-0.1 jansson libzstd)
set(packages libzmq3-dev libyaml-dev libjansson-dev libzstd-dev)
if(WEIGHTSYNC_INI)
  list(APPEND modules inih)
  list(APPEND packages libinih-dev)
endif()

# pip runs no setup script, so name all that is missing at once, as packages.
set(missing)
if(PKG_CONFIG_FOUND)
  pkg_search_module(MSGPACK QUIET IMPORTED_TARGET msgpack-c msgpack)
else()
  list(APPEND missing pkg-config)
endif()
if(NOT MSGPACK_FOUND)
  list(APPEND missing libmsgpack-dev)
endif()
foreach(module package IN ZIP_LISTS modules packages)
  if(PKG_CONFIG_FOUND)
    pkg_check_modules(${module} QUIET ${module})
  endif()
  if(NOT ${module}_FOUND)
    list(APPEND missing ${package})
  endif()
endforeach()
if(missing)
  list(JOIN missing " " missing)
  message(FATAL_ERROR "Some packages are missing. Install these, or your system's equivalents:\n"
                      "  apt-get install ${missing}\n"
                      "Without root, use a wheel or the conda environment of environment.yml.")
endif()
# Only checkpoints and the program use JSON, so the library does not link jansson.
pkg_check_modules(JANSSON REQUIRED IMPORTED_TARGET jansson)
list(REMOVE_ITEM modules jansson)
pkg_check_modules(LIBRARIES REQUIRED IMPORTED_TARGET ${modules})
# CMake spells an -isystem flag from pkg-config one way in a new folder, and another way once it is
# cached. Everything would then be compiled again after the first build.
set_target_properties(PkgConfig::LIBRARIES PROPERTIES
                      INTERFACE_INCLUDE_DIRECTORIES "$CACHE{LIBRARIES_INCLUDE_DIRS}"
                      INTERFACE_COMPILE_OPTIONS "$CACHE{LIBRARIES_CFLAGS_OTHER}")

# Debian 13's msgpack-c.pc names the relative folder "include", which CMake refuses.
list(FILTER MSGPACK_INCLUDE_DIRS INCLUDE REGEX "^/")
set_property(TARGET PkgConfig::MSGPACK PROPERTY INTERFACE_INCLUDE_DIRECTORIES ${MSGPACK_INCLUDE_DIRS})

add_library(weightsync_dependencies INTERFACE)
target_include_directories(weightsync_dependencies INTERFACE ${PROJECT_SOURCE_DIR}
                                                             ${PROJECT_SOURCE_DIR}/include)
target_link_libraries(weightsync_dependencies INTERFACE PkgConfig::MSGPACK PkgConfig::LIBRARIES
                                                        Threads::Threads ${CMAKE_DL_LIBS} m)
if(WEIGHTSYNC_HAS_CUDA)
  find_library(CUDART_STATIC cudart_static REQUIRED HINTS ${CMAKE_CUDA_IMPLICIT_LINK_DIRECTORIES})
  add_library(weightsync_cuda_runtime INTERFACE)
  target_include_directories(weightsync_cuda_runtime SYSTEM
                             INTERFACE ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES})
  target_link_libraries(weightsync_cuda_runtime INTERFACE ${CUDART_STATIC} Threads::Threads
                                                          ${CMAKE_DL_LIBS} rt)
  target_link_libraries(weightsync_dependencies INTERFACE weightsync_cuda_runtime)
endif()
