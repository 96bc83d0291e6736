/* Makes an absolute path mean the same file as the relative one, as after `cd ~/project`.
 *
 * A path's twin is the same path in the mirror. Here a call is led to the twin. twins.py keeps the twins up to date.
 */

#include "library.h"

int leads_to_twins;
static int stays_in_the_mirror;

/* Writes two texts as one path. Says whether there was room. */
static int join(char path[ROOM], const char *start, const char *end) {
    return strlen(start) + strlen(end) < ROOM && strcat(strcpy(path, start), end);
}

static int exists(const char *path) { return !syscall(SYS_faccessat, AT_FDCWD, path, F_OK); }

/* Says whether a path may lie outside the mirror. It is quick, since every file that a program uses passes here. */
int may_be_live(int folder, const char *path) {
    if (!leads_to_twins || !may_be_guarded(path) || starts_with(path, mirror)) return 0;
    if (*path == '/' || strstr(path, "../")) return 1;
    char start[ROOM];
    int error = errno, is_in_the_mirror = starts_with(find_folder(folder, start, sizeof start), mirror);
    errno = error;
    return !is_in_the_mirror;
}

/* Writes the real path of a file's nearest folder that exists, and then the rest. Returns that rest, or NULL. */
static const char *locate(int folder, const char *path, char live[ROOM]) {
    size_t end = strlen(path);
    long opened = -1;
    while (opened < 0) {
        while (end && path[end - 1] == '/') end--;
        if (!end || end >= ROOM) return NULL;
        while (end && path[end - 1] != '/') end--;
        *(char *)mempcpy(live, end ? path : ".", end ? end : 1) = '\0';
        opened = syscall(SYS_openat, folder, live, O_PATH | O_CLOEXEC);
    }
    find_folder(opened, live, ROOM);
    syscall(SYS_close, opened);
    int has_room = *live && strlen(live) + strlen(path + end) < ROOM;
    return has_room && strcat(live, path + end) ? path + end : NULL;
}

/* Says whether a twin is our link to another version of a file, such as that of an earlier run. */
static int leads_to_another_version(const char *twin, const char *live) {
    char target[ROOM] = "";
    struct stat status;
    syscall(SYS_readlinkat, AT_FDCWD, twin, target, ROOM - 1);
    return starts_with(target, "/./") && strcmp(target + 2, live) &&
           !syscall(SYS_newfstatat, AT_FDCWD, target, &status, 0) && S_ISREG(status.st_mode);
}

static int is_own(const char *live, int lacks_its_folder, enum hiding hiding, char twin[ROOM]) {
    struct stat status;
    if (starts_with(live, mirror) || strstr(live, "/../") || !join(twin, mirror, live + 1)) return 0;
    if (lacks_its_folder) return exists(twin);
    /* The folder comes first. In one of data, a look at each file would cost a round trip on a network disk. */
    if (!lies_in_the_mirror(AT_FDCWD, twin)) return 0;
    if (syscall(SYS_newfstatat, AT_FDCWD, twin, &status, AT_SYMLINK_NOFOLLOW)) return 0;
    if (hiding == A_FILE && (S_ISREG(status.st_mode) || leads_to_another_version(twin, live))) return 1;
    if (hiding == A_FOLDER && S_ISDIR(status.st_mode) && lists_more(twin)) return 1;
    return !exists(live) && exists(twin);
}

/* Returns the twin if that is the task's own, as a frozen file or a new one is, or else the path itself. */
const char *own_version(int folder, const char *path, enum hiding hiding, char twin[ROOM]) {
    char live[ROOM];
    int error = errno;
    const char *rest = locate(folder, path, live), *slash = rest ? strchr(rest, '/') : NULL;
    int has_twin = rest && is_own(live, slash && slash[1], hiding, twin);
    /* The code in a linked folder is frozen under the link's name. */
    if (rest && !has_twin && *path == '/' && strcmp(path, live)) has_twin = is_own(path, 0, hiding, twin);
    errno = error;
    return has_twin ? twin : path;
}

/* After a change to "..", goes back into the mirror if that change has led from a linked folder to the live project. */
void return_to_the_mirror(const char *path) {
    if (!hides_links || !(stays_in_the_mirror || starts_with(path, ".."))) return;
    char here[ROOM], twin[ROOM];
    int error = errno;
    if (*find_folder(AT_FDCWD, here, ROOM) && !starts_with(here, mirror) && join(twin, mirror, here + 1))
        syscall(SYS_chdir, twin);
    errno = error;
}

/* If repository.py has made a copy of .git, git must use it. With the live one, it would take frozen files for edits. */
void keep_git_in_the_mirror(void) {
    char copy[ROOM];
    stays_in_the_mirror = join(copy, mirror, "../git") && exists(copy);
    return_to_the_mirror(".");
}
