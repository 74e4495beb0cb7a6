/* The cache is a list of facts about the tree, such as "this dict has this item". It remembers
 * modules, dicts and tensors by address alone, so whatever the program drops is freed at once. That
 * is safe because facts are checked from the root down, and each proves that the object of a later
 * one is alive. If another object has taken that address, it is in the tree, so it is the one to
 * use now. */
#include "python/extension/tensors/module_cache.h"

#include <dlfcn.h>

#include "common/base/memory.h"

enum {
    LOOKAHEAD = 24
};

typedef enum fact_kind {
    FACT_OWNS,  /* `value` is the subject's __dict__ */
    FACT_SIZE,  /* the subject is a dict of `number` items */
    FACT_ITEM,  /* PyDict_Next on the subject, at `number`, gives `key` and `value` */
    FACT_MEMBER /* `number` says whether `key` is in the subject, a set */
} fact_kind;

typedef struct fact {
    PyObject *subject;
    PyObject *key; /* owned, or NULL */
    PyObject *value;
    int32_t number;
    fact_kind kind;
} fact;

typedef struct facts {
    fact *items;
    size_t count;
    size_t capacity;
} facts;

typedef struct module_cache {
    PyObject ob_base;
    facts structure;
    facts persistence;
    facts hooks;       /* of state_dict; valid only if `structure` holds */
    facts tensors;     /* only `value` is used; valid only if `structure` holds */
    uint64_t verified; /* what `changes` was when `structure` last held; 0 for never */
} module_cache;

/* From 3.12 on, Python can report changes to dicts, which spares reading some ten cold cache lines
 * for each module. The calls are public but not in the stable ABI, so they are looked up. */
static int (*report_changes_of)(int watcher, PyObject *dict);
static int watcher;
static uint64_t changes = 1;

static struct {
    PyObject *buffers, *hooks, *modules, *parameters, *pre_hooks, *training, *transient;
} keys;

static int count_change(int event, PyObject *dict, PyObject *key, PyObject *value) {
    (void)event;
    (void)dict;
    /* train() and eval() are called between any two updates, and do not count as a change. */
    changes += key != keys.training || !value || !PyBool_Check(value);
    return 0;
}

static void find_watcher(void) {
    int (*add_watcher)(int (*)(int, PyObject *, PyObject *, PyObject *)) =
        dlsym(RTLD_DEFAULT, "PyDict_AddWatcher");
    watcher = add_watcher ? add_watcher(count_change) : -1;
    report_changes_of = watcher >= 0 ? dlsym(RTLD_DEFAULT, "PyDict_Watch") : NULL;
    PyErr_Clear(); /* there are only a few watchers, and others may have taken them all */
}

static void forget(facts *known) {
    for (size_t i = 0; i < known->count; i++) {
        Py_XDECREF(known->items[i].key);
    }
    free(known->items);
}

static void module_cache_dealloc(PyObject *object) {
    module_cache *self = (module_cache *)object;
    forget(&self->structure);
    forget(&self->persistence);
    forget(&self->hooks);
    forget(&self->tensors);
    module_free_object(object);
}

static bool remember(facts *known, fact item) {
    if (!array_reserve(&known->items, &known->capacity, known->count + 1, sizeof item)) {
        PyErr_NoMemory();
        return false;
    }
    Py_XINCREF(item.key);
    known->items[known->count++] = item;
    return true;
}

/* Remembers the item of `dict` whose key is `wanted`, and gives its value, borrowed, or NULL. */
static PyObject *remember_attribute(facts *known, PyObject *dict, PyObject *wanted) {
    PyObject *expected = PyDict_GetItemWithError(dict, wanted);
    PyObject *key = NULL;
    PyObject *value = NULL;
    for (Py_ssize_t at = 0, next = 0; expected && PyDict_Next(dict, &next, &key, &value);
         at = next) {
        if (value == expected && PyUnicode_Check(key) && PyUnicode_Compare(key, wanted) == 0) {
            fact item = {dict, key, value, (int32_t)at, FACT_ITEM};
            return remember(known, item) ? value : NULL;
        }
    }
    return NULL;
}

static bool is_dict(PyObject *object) {
    return object && PyDict_Check(object);
}

static bool remember_size(facts *known, PyObject *dict) {
    return is_dict(dict) && remember(known, (fact){.subject = dict,
                                                   .number = (int32_t)PyDict_Size(dict),
                                                   .kind = FACT_SIZE});
}

/* Remembers one of a module's three dicts. Appends to `found` the key of each item that counts:
 * it is not None, and not in the optional set `transient`. */
static bool remember_members(module_cache *self, PyObject *dict, PyObject *transient,
                             bool are_tensors, PyObject *found) {
    bool ok = remember_size(&self->structure, dict);
    PyObject *key = NULL;
    PyObject *value = NULL;
    for (Py_ssize_t at = 0, next = 0; ok && PyDict_Next(dict, &next, &key, &value); at = next) {
        int left_out = transient ? PySet_Contains(transient, key) : 0;
        ok = left_out >= 0 &&
             remember(&self->structure, (fact){dict, key, value, (int32_t)at, FACT_ITEM}) &&
             (!transient ||
              remember(&self->persistence, (fact){transient, key, NULL, left_out, FACT_MEMBER}));
        if (ok && !left_out && value != Py_None) {
            ok = PyList_Append(found, key) == 0 &&
                 (!are_tensors || remember(&self->tensors, (fact){.value = value}));
        }
    }
    return ok;
}

/* The size of the module's __dict__ is remembered, since a new attribute may override state_dict.
 * Comparing the hooks' items is enough, since a hook that replaces another has a new key. */
static bool remember_hooks(module_cache *self, PyObject *state) {
    bool ok = remember_size(&self->structure, state);
    PyObject *names[] = {keys.hooks, keys.pre_hooks};
    for (size_t i = 0; ok && i < 2; i++) {
        PyObject *hooks = remember_attribute(&self->hooks, state, names[i]);
        PyObject *key = NULL;
        PyObject *value = NULL;
        ok = remember_size(&self->hooks, hooks);
        for (Py_ssize_t at = 0, next = 0; ok && PyDict_Next(hooks, &next, &key, &value);
             at = next) {
            ok = remember(&self->hooks, (fact){hooks, key, value, (int32_t)at, FACT_ITEM});
        }
    }
    return ok;
}

/* False with no exception if the module does not keep its members in dicts. */
static bool remember_module(module_cache *self, PyObject *state, PyObject *tensors,
                            PyObject *children) {
    PyObject *parameters = remember_attribute(&self->structure, state, keys.parameters);
    PyObject *buffers = remember_attribute(&self->structure, state, keys.buffers);
    PyObject *modules = remember_attribute(&self->structure, state, keys.modules);
    if (!is_dict(parameters) || !is_dict(buffers) || !is_dict(modules)) {
        return false;
    }
    PyObject *transient =
        PyDict_Size(buffers) ? remember_attribute(&self->structure, state, keys.transient) : NULL;
    return !PyErr_Occurred() && remember_hooks(self, state) &&
           remember_members(self, parameters, NULL, true, tensors) &&
           remember_members(self, buffers, transient, true, tensors) &&
           remember_members(self, modules, NULL, false, children);
}

/* Takes the root, or a child of a module that was added earlier. Gives the keys of its own tensors
 * and those of its children, or None if it cannot be cached. */
static PyObject *module_cache_add(PyObject *object, PyObject *module) {
    module_cache *self = (module_cache *)object;
    PyObject *tensors = PyList_New(0);
    PyObject *children = PyList_New(0);
    PyObject *state = tensors && children ? PyObject_GenericGetDict(module, NULL) : NULL;
    PyObject *result = NULL;
    self->verified = 0;
    if (state && remember(&self->structure, (fact){module, NULL, state, 0, FACT_OWNS})) {
        if (remember_module(self, state, tensors, children)) {
            result = PyTuple_Pack(2, tensors, children);
        } else if (!PyErr_Occurred()) {
            result = Py_NewRef(Py_None);
        }
    }
    Py_XDECREF(state);
    Py_XDECREF(tensors);
    Py_XDECREF(children);
    return result;
}

static bool subscribe(PyObject *dict) {
    return !report_changes_of || report_changes_of(watcher, dict) == 0;
}

static bool holds(const fact *known) {
    Py_ssize_t at = known->number;
    PyObject *key = NULL;
    PyObject *value = NULL;
    switch (known->kind) {
    case FACT_OWNS:
        value = PyObject_GenericGetDict(known->subject, NULL);
        Py_XDECREF(value); /* the module still has it */
        return value == known->value && subscribe(value);
    case FACT_SIZE:
        return PyDict_Size(known->subject) == known->number && subscribe(known->subject);
    case FACT_ITEM:
        return PyDict_Next(known->subject, &at, &key, &value) && key == known->key &&
               value == known->value;
    case FACT_MEMBER:
        return PySet_Contains(known->subject, known->key) == known->number;
    }
    return false;
}

static bool all_hold(const facts *known) {
    for (size_t i = 0; i < known->count; i++) {
        if (i + LOOKAHEAD < known->count) {
            __builtin_prefetch(known->items[i + LOOKAHEAD].subject);
        }
        if (!holds(&known->items[i])) {
            PyErr_Clear();
            return false;
        }
    }
    return true;
}

static bool is_unchanged(module_cache *self, PyObject *root, bool checks_hooks) {
    if (!self->structure.count || self->structure.items[0].subject != root) {
        return false;
    }
    /* Another module may have the old root's address while the old root's dict lives on. */
    bool known = report_changes_of && self->verified == changes && holds(&self->structure.items[0]);
    if (!known && !all_hold(&self->structure)) {
        return false;
    }
    self->verified = changes;
    return all_hold(&self->persistence) && (!checks_hooks || all_hold(&self->hooks));
}

/* Takes the root, and whether hooks may have changed. Gives a new list of the tensors under it, or
 * None if anything has changed. No Python code runs between the check and taking the references, so
 * no other thread can come between them. */
static PyObject *module_cache_tensors(PyObject *object, PyObject *arguments) {
    module_cache *self = (module_cache *)object;
    PyObject *root = NULL;
    int checks_hooks = 0;
    if (!PyArg_ParseTuple(arguments, "Op", &root, &checks_hooks)) {
        return NULL;
    }
    const facts *tensors = &self->tensors;
    PyObject *list = PyList_New((Py_ssize_t)tensors->count); /* first: it may collect garbage */
    if (!list) {
        return NULL;
    }
    if (!is_unchanged(self, root, checks_hooks)) {
        Py_DECREF(list);
        return Py_NewRef(Py_None);
    }
    for (size_t i = 0; i < tensors->count; i++) {
        if (i + LOOKAHEAD < tensors->count) {
            __builtin_prefetch(tensors->items[i + LOOKAHEAD].value);
        }
        Py_INCREF(tensors->items[i].value);
        PyList_SetItem(list, (Py_ssize_t)i, tensors->items[i].value);
    }
    return list;
}

bool module_cache_install(PyObject *module) {
    static PyMethodDef methods[] = {
        {"add", module_cache_add, METH_O, NULL},
        {"tensors", module_cache_tensors, METH_VARARGS, NULL},
        {0},
    };
    static PyType_Slot slots[] = {{Py_tp_new, PyType_GenericNew},
                                  {Py_tp_dealloc, module_cache_dealloc},
                                  {Py_tp_methods, methods},
                                  {0}};
    static PyType_Spec spec = {"weightsync._native.ModuleCache", sizeof(module_cache), 0,
                               Py_TPFLAGS_DEFAULT, slots};
    find_watcher();
    return module_intern(&keys.buffers, "_buffers") && module_intern(&keys.modules, "_modules") &&
           module_intern(&keys.parameters, "_parameters") &&
           module_intern(&keys.hooks, "_state_dict_hooks") &&
           module_intern(&keys.pre_hooks, "_state_dict_pre_hooks") &&
           module_intern(&keys.training, "training") &&
           module_intern(&keys.transient, "_non_persistent_buffers_set") &&
           module_add_type(module, &spec, NULL);
}
