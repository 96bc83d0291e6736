/* Asks the supervisor before a program writes a file, or reads one that may be another's. preload.py answers.
 *
 * If the supervisor is gone, every call simply goes on.
 */

#include "library.h"

#include <sys/socket.h>
#include <sys/un.h>

#define SETTINGS "JAXHPC_PRELOAD="
#define LIBRARIES "LD_PRELOAD="
#define MOST_TEXTS 256

static char settings_entry[3 * PATH_MAX], settings[3 * PATH_MAX];
static const char *socket_name, *library, *checkpoint_words, *code_suffixes, *node_folder, *claims_folder;
static long run_began, submitted;
const char *mirror;

size_t count_of(char *const *texts) {
    size_t count = 0;
    while (texts && texts[count]) count++;
    return count;
}

/* Unlike getenv, which bash replaces, this reads any environment. */
static const char *value_in(char *const *environment, const char *start) {
    for (; environment && *environment; environment++)
        if (starts_with(*environment, start)) return *environment + strlen(start);
    return NULL;
}

/* A new glibc renames strtol. */
static long number_in(const char *digits) {
    long number = 0;
    while (digits && *digits) number = 10 * number + *digits++ - '0';
    return number;
}

/* Reads what Preload.variables has written. Says whether this program is a part of a task. */
int read_settings(void) {
    const char *value = value_in(environ, SETTINGS);
    if (!value || strlen(SETTINGS) + strlen(value) >= sizeof settings) return 0;
    strcat(strcpy(settings_entry, SETTINGS), value);
    char *rest = strcpy(settings, value);
    const char *name = strsep(&rest, "\t");
    library = strsep(&rest, "\t");
    run_began = number_in(strsep(&rest, "\t"));
    submitted = number_in(strsep(&rest, "\t"));
    checkpoint_words = strsep(&rest, "\t");
    code_suffixes = strsep(&rest, "\t");
    node_folder = strsep(&rest, "\t");
    claims_folder = strsep(&rest, "\t");
    mirror = rest;
    if (!mirror || *mirror != '/' || strlen(mirror) >= PATH_MAX || strlen(name) > 100) return 0;
    socket_name = name;
    return 1;
}

enum action { OPEN, RENAME, REMOVE, SYMLINK, START, CROSS_DISKS, LOOK, MKDIR, LIST };
enum answer { GO_ON, STOP, YES };

struct question {
    int action, flags;
    int folders[2]; /* of the first two texts */
};

/* Says whether the answer is yes. Most questions need none, and only give the supervisor its turn. */
static int ask(struct question question, const char *const *texts) {
    size_t count = count_of((char *const *)texts);
    struct iovec parts[1 + count];
    parts[0] = (struct iovec){&question, sizeof question};
    for (size_t at = 0; at < count; at++) parts[1 + at] = (struct iovec){(void *)texts[at], strlen(texts[at]) + 1};
    struct msghdr message = {.msg_iov = parts, .msg_iovlen = 1 + count};
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    strcpy(address.sun_path + 1, socket_name);
    size_t length = offsetof(struct sockaddr_un, sun_path) + 1 + strlen(socket_name);

    /* A signal must not let a call through, nor make one fail that could not fail before. */
    long line = syscall(SYS_socket, AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0);
    char answer = GO_ON;
    if (line < 0) return 0;
    if (TEMP_FAILURE_RETRY(syscall(SYS_connect, line, &address, length)) == 0 &&
        TEMP_FAILURE_RETRY(syscall(SYS_sendmsg, line, &message, MSG_NOSIGNAL)) > 0)
        TEMP_FAILURE_RETRY(syscall(SYS_read, line, &answer, 1));
    syscall(SYS_close, line);
    if (answer == STOP) _exit(1);
    return answer == YES;
}

int may_be_guarded(const char *path) {
    return socket_name && path && *path && !starts_with(path, "/dev/") && !starts_with(path, "/proc/") &&
           !starts_with(path, "/sys/") && !strstr(path, "/site-packages/") && !strstr(path, "__pycache__/");
}

static int has_changed_since(long time, int folder, const char *path) {
    struct stat status;
    return !syscall(SYS_newfstatat, folder, path, &status, AT_EMPTY_PATH) && status.st_ctime >= time;
}

/* Spares the supervisor the reading of data, which is older than the run. */
static int may_be_another_tasks(int folder, const char *path) {
    return *claims_folder && !syscall(SYS_faccessat, AT_FDCWD, claims_folder, F_OK) &&
           has_changed_since(run_began, folder, path);
}

/* Each of the suffixes is followed by a comma. */
static int may_be_edited_code(int folder, const char *path) {
    const char *suffix = strrchr(path, '.'), *found = suffix ? strstr(code_suffixes, suffix) : NULL;
    return found && found[strlen(suffix)] == ',' && has_changed_since(submitted, folder, path);
}

/* The words are separated by commas. One that starts with ^ counts only at the start of the last name. */
static int has_checkpoint_word(const char *path) {
    const char *slash = strrchr(path, '/'), *name = slash ? slash + 1 : path;
    for (const char *next = checkpoint_words; *next; next += *next == ',') {
        char word[32] = "";
        size_t length = strcspn(next, ",");
        memcpy(word, next, length < sizeof word ? length : sizeof word - 1);
        if (*word == '^' ? !strncasecmp(name, word + 1, length - 1) : !!strcasestr(path, word)) return 1;
        next += length;
    }
    return 0;
}

static int may_be_a_checkpoint(int folder, const char *path) {
    char start[ROOM];
    return has_checkpoint_word(path) || (*path != '/' && has_checkpoint_word(find_folder(folder, start, sizeof start)));
}

/* Spares the supervisor the unpacking of a data set on the node's own disk. Such a call can overwrite nothing. */
static int is_new_on_the_node(int folder, const char *path, int flags) {
    char start[ROOM];
    if (!(flags & O_EXCL) || !*node_folder || strstr(path, "../")) return 0;
    return starts_with(*path == '/' ? path : find_folder(folder, start, sizeof start), node_folder);
}

void before_look(int folder, const char *path) {
    if (!hides_links || !may_be_guarded(path)) return;
    int error = errno;
    if (may_be_edited_code(folder, path) || may_be_another_tasks(folder, path))
        ask((struct question){LOOK, 0, {folder}}, (const char *[]){path, NULL});
    errno = error;
}

int lists_more(const char *twin) {
    return ask((struct question){LIST, 0, {AT_FDCWD}}, (const char *[]){twin, NULL});
}

void before_mkdir(int folder, const char *path) {
    int error = errno;
    if (may_be_live(folder, path) && !is_new_on_the_node(folder, path, O_EXCL))
        ask((struct question){MKDIR, 0, {folder}}, (const char *[]){path, NULL});
    errno = error;
}

void before_open(int folder, const char *path, int flags) {
    if (!may_be_guarded(path) || flags & (O_DIRECTORY | O_PATH)) return;
    int error = errno, must_ask;
    if (flags & (O_WRONLY | O_RDWR))
        must_ask = !is_new_on_the_node(folder, path, flags);
    else
        must_ask = may_be_edited_code(folder, path) || (!ends_with(path, ".py") && may_be_a_checkpoint(folder, path));
    if (must_ask) ask((struct question){OPEN, flags, {folder}}, (const char *[]){path, NULL});
    errno = error;
}

/* Asks about a read that may be of another task's file. Says whether the path may lead elsewhere by now.
 *
 * It is best asked with the file `opened`, since another task may replace it between the answer and the call.
 * Give -1 where that cannot be done.
 */
int is_anothers(int opened, int folder, const char *path, int flags) {
    if (!may_be_guarded(path) || flags & (O_WRONLY | O_RDWR | O_DIRECTORY | O_PATH) || ends_with(path, ".py")) return 0;
    int error = errno;
    int must_ask = opened < 0 ? may_be_another_tasks(folder, path) : may_be_another_tasks(opened, "");
    int answer = must_ask && ask((struct question){OPEN, flags, {folder}}, (const char *[]){path, NULL});
    errno = error;
    return answer;
}

void before_rename(int folder, const char *path, int to_folder, const char *to, int flags) {
    int error = errno;
    if (path && *path && may_be_guarded(to))
        ask((struct question){RENAME, flags, {folder, to_folder}}, (const char *[]){path, to, NULL});
    errno = error;
}

/* Follows a failed rename or link, since the mirror may lie on another disk than the project. Returns 0 or -1. */
int cross_disks(int folder, const char *path, int to_folder, const char *to, int keeps_source) {
    if (errno != EXDEV || !socket_name) return -1;
    int is_done = ask((struct question){CROSS_DISKS, keeps_source, {folder, to_folder}}, (const char *[]){path, to, NULL});
    errno = EXDEV;
    return is_done ? 0 : -1;
}

static int has_own_twin(int folder, const char *path) {
    char twin[ROOM];
    return own_version(folder, path, A_FILE, twin) != path;
}

void before_remove(int folder, const char *path, int is_folder) {
    int error = errno;
    int may_have_twin = may_be_live(folder, path) && (is_folder || has_own_twin(folder, path));
    if (may_have_twin || (may_be_guarded(path) && may_be_another_tasks(folder, path)))
        ask((struct question){REMOVE, is_rm, {folder}}, (const char *[]){path, NULL});
    errno = error;
}

void before_symlink(int folder, const char *path) {
    int error = errno;
    if (may_be_guarded(path) && !is_new_on_the_node(folder, path, O_EXCL))
        ask((struct question){SYMLINK, 0, {folder}}, (const char *[]){path, NULL});
    errno = error;
}

void before_start(const char *program, char *const *arguments) {
    int error = errno, count = 2;
    const char *search_path = value_in(environ, "PATH=");
    const char *texts[MOST_TEXTS + 1] = {program, search_path ? search_path : ""};
    while (arguments && *arguments && *++arguments && count < MOST_TEXTS) texts[count++] = *arguments;
    /* Python tries each folder of PATH in turn. */
    if (socket_name && program && (!strchr(program, '/') || !syscall(SYS_faccessat, AT_FDCWD, program, X_OK)))
        ask((struct question){START, 0, {AT_FDCWD}}, texts);
    errno = error;
}

size_t room_for_libraries(char *const *environment) {
    const char *libraries = value_in(environment, LIBRARIES);
    return sizeof LIBRARIES ":" + (libraries ? strlen(libraries) : 0) + (socket_name ? strlen(library) : 0);
}

/* Keeps a program guarded that is given its own environment or LD_PRELOAD, unless it is given other settings. */
char *const *guarded(char *const *environment, char **entries, char *libraries) {
    const char *its_settings = value_in(environment, SETTINGS), *its_libraries = value_in(environment, LIBRARIES);
    if (!socket_name || (its_settings && strcmp(its_settings, settings_entry + strlen(SETTINGS)))) return environment;
    size_t count = 0;
    for (; environment && *environment; environment++)
        if (!starts_with(*environment, LIBRARIES)) entries[count++] = *environment;
    strcat(strcpy(libraries, LIBRARIES), its_libraries ? its_libraries : "");
    if (!strstr(libraries, library)) strcat(strcat(libraries, its_libraries ? ":" : ""), library);
    entries[count++] = libraries;
    if (!its_settings) entries[count++] = settings_entry;
    entries[count] = NULL;
    return entries;
}
