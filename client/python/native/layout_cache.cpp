#include "client/python/native/layout_cache.hpp"

#include <cstring>

#include "client/python/native/boxed.hpp"
#include "client/python/native/layout_cache_cell.hpp"
#include "client/python/native/layout_cache_table.hpp"

namespace opkiln::python {
namespace {

PyTypeObject* g_column_type = nullptr;

// It never changes, so steps in several threads cannot disturb each other.
class TensorLayoutCache {
 public:
  TensorLayoutCache(PyObject* groups, PyObject* state, PyObject* keys) : m_keys(share(keys)) {
    const Table table(groups, state, keys, {});
    if (!table.is_readable()) {
      return;
    }
    m_group_sizes = table.group_sizes();
    m_places = table.places();
    m_cells.resize(table.size());
    for (std::size_t cell = 0; cell < table.size(); ++cell) {
      if (table[cell] != nullptr) {
        m_cells[cell] = Cell(table[cell], *m_arena);
      } else if (cell % table.width() == k_grad) {
        m_cells[cell] = Cell::for_gradient_of(m_cells[cell - k_grad]);
      }
      if (cell % table.width() != k_grad) {
        m_written.add(m_cells[cell].tensor().data, m_cells[cell].bytes());
      }
    }
    m_is_usable = m_written.sort();
  }

  // None if a parameter with a gradient has changed in anything but its gradient's address, or if
  // any written memory is shared. Otherwise a byte for each row, 1 if it has a gradient, and for
  // each (rows, keys) that is wanted a dict of columns with those rows. Rows are packed as int64.
  Ref confirm(PyObject* self, PyObject* groups, PyObject* state, bool writes_grads,
              PyObject* wanted) const {
    const Table table(groups, state, m_keys.get(), m_places);
    std::vector<void*> addresses(m_cells.size());
    if (!m_is_usable || !table.is_readable() || table.group_sizes() != m_group_sizes ||
        !matches(table, writes_grads, addresses)) {
      return share(Py_None);
    }
    Ref parts = own(PyList_New(PyList_Size(wanted)));
    for (Py_ssize_t part = 0; part < PyList_Size(wanted); ++part) {
      PyObject* rows = nullptr;
      PyObject* names = nullptr;
      if (PyArg_ParseTuple(PyList_GetItem(wanted, part), "SO!", &rows, &PyTuple_Type, &names) ==
          0) {
        throw PythonError{};
      }
      const std::vector<std::size_t> firsts = present_rows(table, view_bytes(rows));
      Ref columns = own(PyDict_New());
      for (Py_ssize_t index = 0; !firsts.empty() && index < PyTuple_Size(names); ++index) {
        PyObject* name = PyTuple_GetItem(names, index);
        const Ref column = select(self, table, addresses, firsts, column_of(name));
        if (!column) {
          return share(Py_None);
        }
        if (PyDict_SetItem(columns.get(), name, column.get()) != 0) {
          throw PythonError{};
        }
      }
      PyList_SetItem(parts.get(), part, columns.release());
    }
    std::string present;
    for (std::size_t first = 0; first < table.size(); first += table.width()) {
      present += table[first + k_grad] != nullptr ? '\1' : '\0';
    }
    const Ref mask = make_bytes(present);
    return own(PyTuple_Pack(2, mask.get(), parts.get()));
  }

 private:
  bool matches(const Table& table, bool writes_grads, std::vector<void*>& addresses) const {
    Spans grads;
    for (std::size_t first = 0; first < m_cells.size(); first += table.width()) {
      if (table[first + k_grad] == nullptr) {
        continue;
      }
      for (std::size_t column = 0; column < table.width(); ++column) {
        const Cell& cell = m_cells[first + column];
        void*& data = addresses[first + column];
        if (!cell.matches(table[first + column], data) ||
            (column == k_grad ? m_written.meet(data, cell.bytes()) : data != cell.tensor().data)) {
          return false;
        }
      }
      if (writes_grads) {
        grads.add(addresses[first + k_grad], m_cells[first + k_grad].bytes());
      }
    }
    return grads.sort();
  }

  std::size_t column_of(PyObject* name) const {
    for (const auto& [column, text] : {std::pair{k_param, "param"}, std::pair{k_grad, "grad"}}) {
      if (PyUnicode_Check(name) && PyUnicode_CompareWithASCIIString(name, text) == 0) {
        return column;
      }
    }
    const Py_ssize_t index = PySequence_Index(m_keys.get(), name);
    if (index < 0) {
      throw PythonError{};
    }
    return k_first_key + index;
  }

  // The first cell of each of these rows that has a gradient.
  static std::vector<std::size_t> present_rows(const Table& table, std::string_view rows) {
    std::vector<std::size_t> firsts;
    firsts.reserve(rows.size() / sizeof(u64));
    for (u64 row = 0; rows.size() >= sizeof row; rows.remove_prefix(sizeof row)) {
      std::memcpy(&row, rows.data(), sizeof row);
      if (row < table.size() / table.width() && table[row * table.width() + k_grad] != nullptr) {
        firsts.push_back(row * table.width());
      }
    }
    return firsts;
  }

  // Null unless these are plain tensors on one device.
  Ref select(PyObject* self, const Table& table, const std::vector<void*>& addresses,
             const std::vector<std::size_t>& firsts, std::size_t number) const {
    Column column{share(self)};
    column.tensors.reserve(firsts.size());
    column.objects.reserve(firsts.size());
    const Device device = m_cells[firsts.front() + number].tensor().device;
    for (const std::size_t first : firsts) {
      const Cell& cell = m_cells[first + number];
      if (!cell.is_described() || cell.tensor().device != device) {
        return nullptr;
      }
      column.tensors.emplace_back(cell.tensor()).data = addresses[first + number];
      column.objects.push_back(share(table[first + number]));
    }
    return Boxed<Column>::make(g_column_type, std::move(column));
  }

  Ref m_keys;
  std::unique_ptr<client::Arena> m_arena = std::make_unique<client::Arena>();
  std::vector<Py_ssize_t> m_group_sizes;
  std::vector<std::size_t> m_places;
  std::vector<Cell> m_cells;
  Spans m_written;
  bool m_is_usable = false;
};

PyObject* new_layout_cache(PyTypeObject* type, PyObject* arguments, PyObject*) {
  return guarded([&] {
    PyObject* groups = nullptr;
    PyObject* state = nullptr;
    PyObject* keys = nullptr;
    if (PyArg_ParseTuple(arguments, "OOO!", &groups, &state, &PyTuple_Type, &keys) == 0) {
      throw PythonError{};
    }
    return Boxed<TensorLayoutCache>::make(type, {groups, state, keys});
  });
}

PyObject* confirm_layouts(PyObject* self, PyObject* arguments) {
  return guarded([&] {
    PyObject* groups = nullptr;
    PyObject* state = nullptr;
    int writes_grads = 0;
    PyObject* wanted = nullptr;
    if (PyArg_ParseTuple(arguments, "OOpO!", &groups, &state, &writes_grads, &PyList_Type,
                         &wanted) == 0) {
      throw PythonError{};
    }
    return Boxed<TensorLayoutCache>::of(self).confirm(self, groups, state, writes_grads != 0,
                                                      wanted);
  });
}

Py_ssize_t column_length(PyObject* self) { return std::ssize(Boxed<Column>::of(self).tensors); }

PyObject* refuse_new_column(PyTypeObject*, PyObject*, PyObject*) {
  return PyErr_Format(PyExc_TypeError, "a column is made by Roster.confirm");
}

}  // namespace

const Column* Column::of(PyObject* object) {
  return Py_TYPE(object) == g_column_type ? &Boxed<Column>::of(object) : nullptr;
}

Ref make_layout_cache_type() {
  PyType_Slot column_slots[] = {slot(Py_tp_new, refuse_new_column),
                                slot(Py_sq_length, column_length),
                                slot(Py_tp_dealloc, Boxed<Column>::destroy),
                                {}};
  PyType_Spec column{"opkiln._native.Column", sizeof(Boxed<Column>), 0, Py_TPFLAGS_DEFAULT,
                     column_slots};
  g_column_type = reinterpret_cast<PyTypeObject*>(own(PyType_FromSpec(&column)).release());

  static PyMethodDef methods[] = {{"confirm", confirm_layouts, METH_VARARGS}, {}};
  PyType_Slot slots[] = {slot(Py_tp_new, new_layout_cache),
                         slot(Py_tp_methods, methods),
                         slot(Py_tp_dealloc, Boxed<TensorLayoutCache>::destroy),
                         {}};
  PyType_Spec layout_cache{"opkiln._native.TensorLayoutCache", sizeof(Boxed<TensorLayoutCache>), 0,
                           Py_TPFLAGS_DEFAULT, slots};
  return own(PyType_FromSpec(&layout_cache));
}

}  // namespace opkiln::python
