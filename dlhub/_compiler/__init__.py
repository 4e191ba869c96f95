"""From TIR and Relax to machine code. It imports TVM's compiler, so it is imported lazily."""
