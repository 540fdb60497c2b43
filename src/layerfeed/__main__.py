from layerfeed._cli import main

raise SystemExit(main())
