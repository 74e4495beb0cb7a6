#include "common/control/key.h"

#include <ctype.h>
#include <errno.h>
#include <fcntl.h>
#include <pwd.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/random.h>
#include <sys/stat.h>
#include <unistd.h>

#include "common/base/log.h"

#define KEY_FAMILY "weightsync-key-v"
#define KEY_TAG KEY_FAMILY "1"
#define BYTE_ORDER_MARK "\xef\xbb\xbf"

enum {
    KEY_DIGITS = 2 * KEY_BYTES,
    MAX_FILE_BYTES = 1024
};

static bool write_new_key(int file) {
    uint8_t bytes[KEY_BYTES];
    char digits[KEY_DIGITS + 1];
    if (getentropy(bytes, sizeof bytes) != 0) {
        return false;
    }
    for (size_t i = 0; i < KEY_BYTES; i++) {
        snprintf(digits + 2 * i, 3, "%02x", bytes[i]);
    }
    bool written = dprintf(file, KEY_TAG " %s\n", digits) > 0 && fsync(file) == 0;
    explicit_bzero(bytes, sizeof bytes);
    explicit_bzero(digits, sizeof digits);
    return written;
}

/* Names the file without replacing another. NFS has only link for that, and some file systems
 * have only renameat2. */
static bool give_name(const char *temporary, const char *path) {
    return link(temporary, path) == 0 ||
           (errno != EEXIST &&
            renameat2(AT_FDCWD, temporary, AT_FDCWD, path, RENAME_NOREPLACE) == 0);
}

wsync_status key_create(const char *path, wsync_error *error) {
    char temporary[PATH_MAX];
    if (snprintf(temporary, sizeof temporary, "%s.XXXXXX", path) >= (int)sizeof temporary) {
        return error_set(error, WSYNC_ERR_INVALID, "the key file's path is too long");
    }
    int file = mkostemp(temporary, O_CLOEXEC);
    if (file < 0) {
        return error_from_errno(error, "cannot create the key file %s", path);
    }
    wsync_status status = WSYNC_OK;
    if (!write_new_key(file) || !give_name(temporary, path)) {
        status =
            errno == EEXIST
                ? error_set(error, WSYNC_ERR_IN_USE,
                            "%s already exists, and a key never replaces a file; name a new one",
                            path)
                : error_from_errno(error, "cannot write the key file %s", path);
    }
    close(file);
    unlink(temporary);
    return status;
}

static wsync_status find_own_path(char *path, wsync_error *error) {
    const char *base = getenv("XDG_CONFIG_HOME");
    const char *below = "";
    struct passwd entry;
    struct passwd *user = NULL;
    char strings[4096];
    if (!base || base[0] != '/') {
        base = getenv("HOME");
        below = "/.config";
    }
    if (!base || base[0] != '/') {
        getpwuid_r(geteuid(), &entry, strings, sizeof strings, &user);
        base = user ? user->pw_dir : NULL;
    }
    if (!base || snprintf(path, PATH_MAX, "%s%s/weightsync/key", base, below) >= PATH_MAX) {
        return error_set(error, WSYNC_ERR_SETTINGS,
                         "this user has no home folder to keep a key in; set key_file");
    }
    return WSYNC_OK;
}

static wsync_status ensure_own_key(char *path, wsync_error *error) {
    TRY(find_own_path(path, error));
    if (access(path, F_OK) == 0) {
        return WSYNC_OK;
    }
    /* If a folder cannot be made, key_create reports it. */
    for (char *slash = strchr(path + 1, '/'); slash; slash = strchr(slash + 1, '/')) {
        *slash = '\0';
        mkdir(path, 0700);
        *slash = '/';
    }
    wsync_error failure = WSYNC_ERROR_INIT;
    wsync_status status = key_create(path, &failure);
    if (status == WSYNC_OK) {
        log_write(WSYNC_LOG_INFO, "made the key %s; other hosts need a copy of it", path);
    } else if (status != WSYNC_ERR_IN_USE) {
        return error_set(error, status, "%s; set key_file to keep the key elsewhere",
                         failure.message);
    }
    return WSYNC_OK;
}

static const char *skip_space(const char *text) {
    return text + strspn(text, " \t\r\n");
}

static bool starts_with(const char *text, const char *start) {
    return strncmp(text, start, strlen(start)) == 0;
}

static wsync_status parse(const char *text, secret_key *key, wsync_error *error) {
    text = skip_space(text + (starts_with(text, BYTE_ORDER_MARK) ? strlen(BYTE_ORDER_MARK) : 0));
    if (!starts_with(text, KEY_FAMILY)) {
        return error_set(error, WSYNC_ERR_SETTINGS,
                         "%s is not a weightsync key; `weightsync keygen FILE` makes one",
                         key->path);
    }
    if (!starts_with(text, KEY_TAG) || isdigit((unsigned char)text[strlen(KEY_TAG)])) {
        return error_set(error, WSYNC_ERR_SETTINGS, "the key %s needs a newer weightsync",
                         key->path);
    }
    const char *digits = skip_space(text + strlen(KEY_TAG));
    if (strspn(digits, "0123456789abcdefABCDEF") != KEY_DIGITS ||
        *skip_space(digits + KEY_DIGITS) != '\0') {
        return error_set(error, WSYNC_ERR_SETTINGS,
                         "the key %s is damaged: %d hexadecimal digits must follow " KEY_TAG,
                         key->path, KEY_DIGITS);
    }
    for (size_t i = 0; i < KEY_BYTES; i++) {
        char pair[] = {digits[2 * i], digits[2 * i + 1], '\0'};
        key->bytes[i] = (uint8_t)strtoul(pair, NULL, 16);
    }
    return WSYNC_OK;
}

wsync_status key_load(const char *path, secret_key *key, wsync_error *error) {
    snprintf(key->path, sizeof key->path, "%s", path);
    if (path[0] == '\0') {
        TRY(ensure_own_key(key->path, error));
    }
    /* Without O_NONBLOCK, a pipe that nobody writes to would hang the open. */
    int file = open(key->path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
    char text[MAX_FILE_BYTES + 1] = "";
    struct stat about;
    wsync_status status = WSYNC_OK;
    if (file < 0 || fstat(file, &about) != 0 || read(file, text, MAX_FILE_BYTES) < 0) {
        char reason[128];
        status = error_set(error, WSYNC_ERR_SETTINGS,
                           "cannot read the key file %s: %s; `weightsync keygen` makes a key, and "
                           "every host needs a copy",
                           key->path, strerror_r(errno, reason, sizeof reason));
    } else {
        status = parse(text, key, error);
        if (status == WSYNC_OK && (about.st_mode & S_IROTH)) {
            log_write(WSYNC_LOG_WARNING, "every user may read the key %s; chmod 600 it", key->path);
        }
    }
    if (file >= 0) {
        close(file);
    }
    explicit_bzero(text, sizeof text);
    return status;
}
