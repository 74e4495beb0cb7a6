#include "common/transport/rdma/ucx_library.h"

#include <dlfcn.h>
#include <pthread.h>
#include <stdarg.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "common/base/identity.h"
#include "common/base/log.h"
#include "common/base/memory.h"
#include "common/settings/settings.h"

#define LIBRARY "libucp.so.0"

/* UCX reads these only from the environment, as it is loaded. Without them it takes signals,
 * patches the code of mmap and cudaMalloc, starts a thread that serves its state, and prints. */
static const struct {
    const char *name;
    char *assignment;
} quiet_variables[] = {
#define VARIABLE(name, value)                                                                      \
    { name, name "=" value }
    VARIABLE("UCX_HANDLE_ERRORS", "none"),
    VARIABLE("UCX_ERROR_SIGNALS", ""),
    VARIABLE("UCX_DEBUG_SIGNO", "0"),
    VARIABLE("UCX_MEM_EVENTS", "n"),
    VARIABLE("UCX_MEM_MMAP_HOOK_MODE", "none"),
    VARIABLE("UCX_MEM_CUDA_HOOK_MODE", "none"),
    VARIABLE("UCX_MEM_LOG_LEVEL", "fatal"),
    VARIABLE("UCX_MEMTYPE_CACHE", "n"),
    VARIABLE("UCX_VFS_ENABLE", "n"),
    VARIABLE("UCX_WARN_UNUSED_ENV_VARS", "n"),
#undef VARIABLE
};

ucx_functions ucx;

static pthread_mutex_t load_lock = PTHREAD_MUTEX_INITIALIZER;
static _Atomic uint64_t loading_process; /* 0 until it is loaded */
static char loaded_path[SETTINGS_TEXT_BYTES];
static bool is_shared; /* the application had loaded it first */
static atomic_bool is_exiting;

static _Thread_local bool is_own_thread;
static _Thread_local char logged_error[400];

static int take_log_line(const char *file, unsigned line, const char *function, int level,
                         const void *component, const char *format, va_list arguments)
    __attribute__((format(printf, 6, 0)));

static int take_log_line(const char *file, unsigned line, const char *function, int level,
                         const void *component, const char *format, va_list arguments) {
    (void)file, (void)line, (void)function, (void)component;
    if (is_shared && !is_own_thread) {
        return UCX_LOG_PASS_ON;
    }
    char text[sizeof(logged_error)];
    (void)vsnprintf(text, sizeof(text), format, arguments);
    if (level < UCX_LOG_WARNING && logged_error[0] == '\0') {
        memcpy(logged_error, text, sizeof(text));
    }
    /* UCX's destructors complain of open handles, when the application's sink may be gone. */
    if (!is_exiting) {
        log_write(WSYNC_LOG_DEBUG, "UCX: %s", text);
    }
    return UCX_LOG_HANDLED;
}

static void note_exit(void) {
    is_exiting = true;
}

/* setenv may free the array that another thread's getenv is reading. So this puts the variables in
 * front of a copy that is never freed, and afterwards steps past them. */
static void *open_quietly(const char *path) {
    size_t count = 0;
    while (environ != NULL && environ[count] != NULL) {
        count++;
    }
    char **copy = (char **)calloc(COUNT_OF(quiet_variables) + count + 1, sizeof(*copy));
    if (copy == NULL) {
        return NULL;
    }
    const char *added[COUNT_OF(quiet_variables)];
    size_t added_count = 0;
    for (size_t i = 0; i < COUNT_OF(quiet_variables); i++) {
        if (getenv(quiet_variables[i].name) == NULL) {
            added[added_count] = quiet_variables[i].name;
            copy[added_count++] = quiet_variables[i].assignment;
        }
    }
    for (size_t i = 0; i < count; i++) {
        copy[added_count + i] = environ[i];
    }
    static char **volatile kept;
    environ = kept = copy;
    void *found = dlopen(path, RTLD_NOW | RTLD_LOCAL);
    if (environ == kept) {
        environ = copy + added_count;
        return found;
    }
    for (size_t i = 0; i < added_count; i++) {
        (void)unsetenv(added[i]);
    }
    return found;
}

static bool find_functions(void *found, void *push_log_handler) {
    const struct {
        const char *name;
        void *member;
    } wanted[] = {
        {"ucs_log_push_handler", push_log_handler},
        {"ucp_get_version", &ucx.version},
        {"ucs_status_string", &ucx.result_text},
        {"ucp_config_read", &ucx.config_read},
        {"ucp_config_modify", &ucx.config_set},
        {"ucp_config_release", &ucx.config_free},
        {"ucp_init_version", &ucx.context_open},
        {"ucp_context_query", &ucx.context_query},
        {"ucp_cleanup", &ucx.context_close},
        {"ucp_worker_create", &ucx.worker_open},
        {"ucp_worker_get_address", &ucx.worker_address},
        {"ucp_worker_release_address", &ucx.address_free},
        {"ucp_worker_progress", &ucx.worker_progress},
        {"ucp_worker_destroy", &ucx.worker_close},
        {"ucp_mem_map", &ucx.memory_register},
        {"ucp_mem_query", &ucx.memory_query},
        {"ucp_mem_unmap", &ucx.memory_unregister},
        {"ucp_rkey_pack", &ucx.key_pack},
        {"ucp_rkey_buffer_release", &ucx.packed_key_free},
        {"ucp_ep_rkey_unpack", &ucx.key_unpack},
        {"ucp_rkey_destroy", &ucx.key_free},
        {"ucp_ep_create", &ucx.endpoint_open},
        {"ucp_ep_close_nbx", &ucx.endpoint_close},
        {"ucp_get_nbx", &ucx.read},
        {"ucp_request_check_status", &ucx.request_result},
        {"ucp_request_free", &ucx.request_free},
    };
    bool is_complete = true;
    for (size_t i = 0; i < COUNT_OF(wanted); i++) {
        void *symbol = dlsym(found, wanted[i].name);
        is_complete = is_complete && symbol != NULL;
        memcpy(wanted[i].member, (const void *)&symbol, sizeof(symbol));
    }
    return is_complete;
}

/* Never globally: NIXL brings a UCX of its own, which would bind to this one's symbols and hang. */
static wsync_status load(const char *path, wsync_error *error) {
    void *found = dlopen(path, RTLD_NOW | RTLD_LOCAL | RTLD_NOLOAD);
    is_shared = found != NULL;
    found = found != NULL ? found : open_quietly(path);
    if (found == NULL) {
        const char *reason = dlerror();
        return error_set(error, WSYNC_ERR_TRANSPORT,
                         "cannot load UCX (%s); install it, or set ucx_library",
                         reason != NULL ? reason : "out of memory");
    }
    void (*push_log_handler)(__typeof__(take_log_line) *handler) = NULL;
    if (!find_functions(found, (void *)&push_log_handler) || ucx_release() < UCX_OLDEST_RELEASE) {
        return error_set(error, WSYNC_ERR_TRANSPORT,
                         "%s is not the libucp of UCX " UCX_RELEASE_FORMAT
                         " or later; install one, or set ucx_library",
                         path, UCX_RELEASE_PARTS(UCX_OLDEST_RELEASE));
    }
    push_log_handler(take_log_line);
    (void)atexit(note_exit);
    (void)snprintf(loaded_path, sizeof(loaded_path), "%s", path);
    loading_process = identity_of_process();
    return WSYNC_OK;
}

wsync_status ucx_load(const char *path, wsync_error *error) {
    /* A load that failed once fails again, and each try would leave a copy of the environment. */
    static char failed_path[SETTINGS_TEXT_BYTES];
    static wsync_error failure = WSYNC_ERROR_INIT;
    if (loading_process != 0 && loading_process != identity_of_process()) {
        return error_set(error, WSYNC_ERR_TRANSPORT,
                         "this process was forked from one that used UCX; spawn it instead");
    }
    const char *wanted = path[0] != '\0' ? path : LIBRARY;
    pthread_mutex_lock(&load_lock);
    if (loading_process == 0 && strcmp(wanted, failed_path) != 0 &&
        load(wanted, &failure) != WSYNC_OK) {
        (void)snprintf(failed_path, sizeof(failed_path), "%s", wanted);
    }
    wsync_status status = loading_process != 0 ? WSYNC_OK : error_copy(error, &failure);
    pthread_mutex_unlock(&load_lock);
    if (status == WSYNC_OK && path[0] != '\0' && strcmp(path, loaded_path) != 0) {
        return error_set(error, WSYNC_ERR_TRANSPORT,
                         "this process already uses %s, so ucx_library cannot name another",
                         loaded_path);
    }
    return status;
}

unsigned ucx_release(void) {
    unsigned version[3] = {0};
    ucx.version(&version[0], &version[1], &version[2]);
    return version[0] * 100 + version[1];
}

void ucx_forget_log(void) {
    is_own_thread = true;
    logged_error[0] = '\0';
}

wsync_status ucx_status(ucx_result result, const char *action, wsync_error *error) {
    if (result >= 0) {
        return WSYNC_OK;
    }
    bool has_more = logged_error[0] != '\0';
    error_write(error, WSYNC_ERR_TRANSPORT, "UCX cannot %s: %s%s%s%s", action,
                ucx.result_text(result), has_more ? " (" : "", logged_error, has_more ? ")" : "");
    ucx_forget_log();
    return WSYNC_ERR_TRANSPORT;
}
