"""The one place that joins the compiler and the runtime. The compiler is imported only when it is needed."""
