#include "common/collective/gpu/nccl_variables.h"

#include <limits.h>
#include <pthread.h>
#include <pwd.h>
#include <stdio.h>
#include <stdlib.h>
#include <strings.h>
#include <unistd.h>

#include "common/base/memory.h"

/* The files' lines, each ending in a NUL. NCCL too reads them once, and takes a name's first. */
static blob configured;

static void read_file(const char *path) {
    FILE *file = fopen(path, "re");
    if (file == NULL) {
        return;
    }
    char *line = NULL;
    size_t capacity = 0;
    while (getline(&line, &capacity, file) >= 0) {
        line[strcspn(line, "\n")] = '\0';
        (void)blob_append(&configured, line, strlen(line) + 1);
    }
    free(line);
    (void)fclose(file);
}

static void read_files(void) {
    const char *chosen = getenv("NCCL_CONF_FILE");
    struct passwd entry;
    struct passwd *user = NULL;
    char texts[4096];
    char path[PATH_MAX];
    if (chosen != NULL && chosen[0] != '\0') {
        read_file(chosen);
    } else if (getpwuid_r(getuid(), &entry, texts, sizeof texts, &user) == 0 && user != NULL) {
        /* NCCL ignores $HOME. */
        (void)snprintf(path, sizeof path, "%s/.nccl.conf", user->pw_dir);
        read_file(path);
    }
    read_file("/etc/nccl.conf");
}

const char *nccl_variable(const char *name) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, read_files);
    const char *value = getenv(name);
    size_t length = strlen(name);
    for (size_t at = 0; value == NULL && at < configured.size;
         at += strlen(configured.data + at) + 1) {
        const char *line = configured.data + at;
        value = strncmp(line, name, length) == 0 && line[length] == '=' ? line + length + 1 : NULL;
    }
    return value;
}

wsync_status nccl_check_can_stay_on_host(wsync_error *error) {
    const char *network = nccl_variable("NCCL_NET");
    return network == NULL || strcasecmp(network, "Socket") == 0
               ? WSYNC_OK
               : error_set(error, WSYNC_ERR_AUTH,
                           "NCCL_NET=%.40s may send it over the network even within a host",
                           network);
}
